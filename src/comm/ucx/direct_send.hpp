#pragma once

#include <algorithm>

#include "comm/channel/channel.hpp"
#include "comm/ucx/library.hpp"

namespace transduct::detail::comm {

/// A direct chunk, as an object of a generic UCX datatype. UCX never gets the address of the user's
/// array. It asks for the chunk's bytes when its socket has room for them, and these are the same
/// bytes that a staged chunk has: the slot's header and padding, and then the payload.
struct DirectSend {
  Channel* channel = nullptr;
  std::uint64_t chunk = 0;
  const std::byte* prefix = nullptr;  ///< The header and the padding, which lie in the slot.
  std::size_t prefix_bytes = 0;
  std::size_t payload_bytes = 0;

  /// Returns the callbacks of the datatype. A send's buffer is one DirectSend, which must live
  /// until the send has ended. Nothing is received with this datatype.
  static const ucp_generic_dt_ops_t& callbacks() {
    static constexpr ucp_generic_dt_ops_t callbacks{
        .start_pack = [](void*, const void* send, size_t) { return const_cast<void*>(send); },
        .start_unpack = nullptr,
        .packed_size = [](void* send) { return static_cast<DirectSend*>(send)->bytes(); },
        .pack =
            [](void* send, size_t offset, void* to, size_t room) {
              return static_cast<DirectSend*>(send)->pack(offset, static_cast<std::byte*>(to),
                                                          room);
            },
        .unpack = nullptr,
        .finish = [](void* send) { static_cast<DirectSend*>(send)->finish(); }};
    return callbacks;
  }

  std::size_t bytes() const { return prefix_bytes + payload_bytes; }

  /// Copies at most `room` of the bytes from `offset` on, and returns how many.
  std::size_t pack(std::size_t offset, std::byte* to, std::size_t room) const {
    const std::size_t end = offset + std::min(room, bytes() - offset);
    const std::size_t payload_from = std::clamp(prefix_bytes, offset, end);
    if (offset < payload_from) std::memcpy(to, prefix + offset, payload_from - offset);
    if (payload_from < end) {
      channel->direct.read(chunk, payload_from - prefix_bytes, end - payload_from,
                           to + (payload_from - offset));
    }
    return end - offset;
  }

  void finish() const {
    channel->direct.finish_reading(chunk);
    channel->ends.own_doorbell.ring(channel->outgoing.doorbell_bit());
  }
};

}  // namespace transduct::detail::comm
