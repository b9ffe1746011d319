// The tag-matching protocol: what the slots of a Matcher's rings carry.
//
// - A short message is *eager*: it is sent at once, as long as the sender has credit. If no receive
//   is posted for it, the receiver keeps a copy, and gives the credit back once a receive has taken
//   that copy.
// - For any other message the sender sends only a *request to send*. The data follows when a
//   receive has matched the request, and the receiver has replied that it is *clear to send*.
//
// The receiver can therefore always empty the ring, no message waits behind one that has no
// receive, and unexpected messages take a bounded amount of memory.
#pragma once

#include <cstdint>

#include "comm/channel/ring.hpp"

namespace transduct::detail::comm {

/// What a Matcher writes in place of a slot's Header.
struct Packet {
  enum class Kind : std::uint8_t {
    eager,            ///< An eager message, with the first chunk of its data.
    eager_rest,       ///< That message's next chunk. No other packet comes between the chunks.
    request_to_send,  ///< A message, without its data.
    clear_to_send,    ///< The reply to a request that a receive has matched.
    reject,           ///< The reply to a request whose receive has another count or dtype.
    data,             ///< The next chunk of the earliest cleared message that is not complete.
    credit,           ///< Gives back `count` bytes of credit.
  };

  std::uint64_t count = 0;
  std::int32_t tag = 0;
  std::uint32_t bytes = 0;   ///< The length of the payload.
  std::uint32_t number = 0;  ///< Numbers a request to send, so that the reply can name it.
  Element element = 0;
  Kind kind = Kind::eager;
  std::uint8_t unused[2] = {};
};
static_assert(sizeof(Packet) == sizeof(Header));
static_assert(offsetof(Packet, bytes) == offsetof(Header, bytes), "a proxy reads the length");

/// The credit that a sender starts with. It bounds the memory that the receiver spends on that
/// sender's eager messages.
inline constexpr std::uint64_t most_credit = std::uint64_t{2} << 20;

/// The longest eager message. The credit covers several, so that one need not wait for the credit
/// of the one before to come back.
inline constexpr std::uint64_t eager_limit = std::uint64_t{512} << 10;

/// The credit that an eager message takes: its data, and the receiver's record of it.
constexpr std::uint64_t eager_cost(std::uint64_t bytes) {
  constexpr std::uint64_t record_bytes = 128;
  return bytes + record_bytes;
}

}  // namespace transduct::detail::comm
