#pragma once

#include <atomic>

#include "comm/channel/ring.hpp"

namespace transduct::detail::comm {

/// What a TransferQueue needs of the network. A peer on another host can't map our rings, so a
/// proxy in this process takes the peer's place at their far end, and moves the slots over the
/// network.
///
/// The proxy has a thread. A caller that waits for a transfer does that thread's work itself, which
/// saves two wake-ups and a core.
class Proxy {
 public:
  /// Sends and receives whatever is ready, unless another thread is doing so, and returns whether
  /// anything moved. The proxy's thread pauses for as long as these calls keep coming.
  virtual bool progress() = 0;
  /// Makes the proxy's thread take over at once. A caller of `progress` calls this before it
  /// sleeps.
  virtual void resume_thread() = 0;

  /// Whether it is worth sending large messages straight from the user's array.
  virtual bool allows_zero_copy() const = 0;
  /// Drops the connection to `peer` for good. On return, no user's array is being read for it.
  virtual void disconnect(int peer) = 0;

 protected:
  ~Proxy() = default;
};

/// The outgoing chunks that a proxy sends straight from the user's array. Such a chunk takes a slot
/// like any other, but only its header lies in the slot.
struct ZeroCopyChunks {
  /// For each slot, the address of its payload, or null if the payload is in the slot. The queue
  /// sets an address before it publishes the slot, and the proxy clears it before it releases the
  /// slot.
  const std::byte* payloads[Ring::slots] = {};
  /// The proxy has finished reading users' arrays for this many chunks.
  std::atomic<std::uint64_t> completed{0};
};

}  // namespace transduct::detail::comm
