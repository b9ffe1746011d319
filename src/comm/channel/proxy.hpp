#pragma once

#include <atomic>

#include "comm/channel/ring.hpp"

namespace transduct::detail::comm {

/// What stands at the far end of the rings to another host. It has a thread, but a caller that
/// waits for a transfer does that thread's work, which saves two wake-ups and a core.
class Proxy {
 public:
  /// Does a round of the work, unless another thread is at it. Returns whether anything moved. The
  /// proxy's thread rests for as long as these calls keep coming.
  virtual bool progress() = 0;
  /// The caller is about to sleep, so the thread must take over at once.
  virtual void resume_thread() = 0;

  /// Whether it is worth sending large messages straight from the user's array.
  virtual bool allows_zero_copy() const = 0;
  /// Drops the connection to `peer` for good. On return, no user's array is being read for it.
  virtual void disconnect(int peer) = 0;

 protected:
  ~Proxy() = default;
};

/// The outgoing chunks that a proxy sends straight from the user's array. Such a chunk takes a slot
/// like any other, but only its header lies there.
struct ZeroCopyChunks {
  /// For each slot, where its payload lies, or null if that is in the slot. The queue sets a
  /// pointer before it publishes the slot, and the proxy clears it before it releases the slot.
  const std::byte* payloads[Ring::slots] = {};
  /// The proxy reads no user's array for any chunk whose number is below this.
  std::atomic<std::uint64_t> completed{0};
};

}  // namespace transduct::detail::comm
