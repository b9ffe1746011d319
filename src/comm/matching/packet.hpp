// What the slots of a matcher's rings carry.
//
// A short message travels at once, as long as the sender has credit, and the receiver keeps it
// until it is wanted. Any other is only offered, and stays with its sender until a receive matches
// it. The receiver can therefore always empty the ring, no message waits behind another, and the
// messages that come early take a bounded amount of memory.
#pragma once

#include <cstdint>

#include "comm/channel/ring.hpp"

namespace transduct::detail::comm {

/// Takes the place of a slot's Header.
struct Packet {
  enum class Kind : std::uint8_t {
    eager,            ///< A message, with the first chunk of its data.
    eager_rest,       ///< Its next chunk. No other packet comes between the chunks.
    request_to_send,  ///< A message, without its data.
    clear_to_send,    ///< The answer to an offer that a receive has matched.
    reject,           ///< The answer to one whose receive has another count or dtype.
    data,             ///< The next chunk of the earliest accepted message that is not complete.
    credit,           ///< Gives back `count` bytes of credit.
  };

  std::uint64_t count = 0;
  std::int32_t tag = 0;
  std::uint32_t bytes = 0;   ///< Of the payload.
  std::uint32_t number = 0;  ///< Of an offer, by which the answer names it.
  Element element = 0;
  Kind kind = Kind::eager;
  std::uint8_t unused[2] = {};
};
static_assert(sizeof(Packet) == sizeof(Header));

/// The most memory that a receiver spends on the data of one peer's early messages.
inline constexpr std::uint64_t most_credit = std::uint64_t{2} << 20;

/// The longest message that travels at once. The credit covers several, so that the next one need
/// not wait for the credit of the last to come back.
inline constexpr std::uint64_t eager_limit = std::uint64_t{512} << 10;

/// The credit that a whole message takes: its data, and the receiver's record of it.
constexpr std::uint64_t eager_cost(std::uint64_t bytes) {
  constexpr std::uint64_t record_bytes = 128;
  return bytes + record_bytes;
}

}  // namespace transduct::detail::comm
