#pragma once

#include <atomic>
#include <mutex>

#include "comm/channel/ring.hpp"
#include "comm/message/strided.hpp"

namespace transduct::detail::comm {

/// The payloads that go to another host straight from the user's array, without staging. Such a
/// *direct* chunk takes a slot like any other, but only its header lies there.
///
/// The network can't take back a send that it has begun. So if a transfer must end before the proxy
/// has read its payloads, the ring's writer copies them to their slots after all, and the proxy
/// reads on from there.
///
/// The ring's writer and the proxy may call their methods at the same time.
class DirectPayloads {
 public:
  /// A shorter payload is staged, so that its send can end at once.
  static constexpr std::size_t shortest = std::size_t{16} << 10;

  // The ring's writer uses the methods of this group.

  /// Takes the place of `copy`, which would stage the payload of `chunk`. Call this before the
  /// chunk is published. Returns false if the payload is strided or short, and must be staged.
  bool try_to_add(std::uint64_t chunk, const Copy& copy) {
    if (copy.bytes < shortest || copy.layout != nullptr) return false;
    const std::lock_guard held(mutex_);
    payloads_[chunk % Ring::slots] = {copy.array + copy.offset, copy.slot, copy.bytes};
    ++unread_;
    return true;
  }

  /// Returns how many payloads the proxy has yet to finish reading.
  int unread() const { return unread_.load(); }

  /// Copies the unread payloads to their slots. Afterwards the proxy reads no user's array.
  void stage_unread() {
    const std::lock_guard held(mutex_);
    for (Payload& payload : payloads_) {
      if (payload.source == payload.slot) continue;
      std::memcpy(payload.slot, payload.source, payload.bytes);
      payload.source = payload.slot;
    }
  }

  // The proxy uses the methods of this group.

  /// Whether a published chunk is direct.
  bool has(std::uint64_t chunk) {
    if (unread() == 0) return false;
    const std::lock_guard held(mutex_);
    return payloads_[chunk % Ring::slots].bytes != 0;
  }

  /// Returns `reader(payload)` for a direct chunk. The address is valid only during that call.
  template <class Reader>
  auto read(std::uint64_t chunk, const Reader& reader) {
    const std::lock_guard held(mutex_);
    return reader(payloads_[chunk % Ring::slots].source);
  }

  /// Says that the payload of `chunk` will not be read again.
  void finish_reading(std::uint64_t chunk) {
    const std::lock_guard held(mutex_);
    Payload& payload = payloads_[chunk % Ring::slots];
    payload = {payload.slot, payload.slot, 0};
    --unread_;
  }

 private:
  struct Payload {
    const std::byte* source = nullptr;  // This points into the user's array, or else at `slot`.
    std::byte* slot = nullptr;
    std::size_t bytes = 0;  // This is 0 unless the slot holds a direct chunk that is unread.
  };

  std::mutex mutex_;  // Guards `payloads_`, and is held while a user's array is read.
  Payload payloads_[Ring::slots];
  std::atomic<int> unread_{0};
};

}  // namespace transduct::detail::comm
