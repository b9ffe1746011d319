// What each bit of a rank's Doorbell means. Peers ring that doorbell too, so these bits are part of
// the protocol.
#pragma once

#include <cstdint>

namespace transduct::detail::comm::doorbell_bits {

/// The low bits belong to the queues, and the top two of the 32 to the progress thread.
inline constexpr int queue_bits = 30;
inline constexpr std::uint32_t all_queues = (1U << queue_bits) - 1;
/// The progress thread has a transfer to start at once.
inline constexpr std::uint32_t urgent_work = 1U << queue_bits;
/// A background transfer has been queued.
inline constexpr std::uint32_t new_work = 1U << (queue_bits + 1);

/// Returns the bit of the queue to or from `peer`. In a large job, queues share bits and wake one
/// another.
constexpr std::uint32_t of_queue(int peer, bool sending) {
  return 1U << (2 * peer + (sending ? 1 : 0)) % queue_bits;
}

}  // namespace transduct::detail::comm::doorbell_bits
