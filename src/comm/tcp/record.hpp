// Once a channel to another host is open, each direction of its socket is a stream of records. A
// record is a RecordHead and, if it carries a chunk, that chunk's payload.
//
// The last record gives the sender's CloseReason, so a rank learns that its peer has left only
// after all that the peer had sent. A stream that ends without that record means that the peer has
// died, unless it answers this rank's own closing.
#pragma once

#include "comm/network/far_ends.hpp"

namespace transduct::detail::comm {

struct RecordHead {
  enum class Kind : std::uint8_t { ack, chunk, last };

  Ack ack{};        ///< Every record carries the sender's current ack.
  Header header{};  ///< The chunk's header. `header.bytes` of payload follow the head.
  Kind kind = Kind::ack;
  CloseReason why = CloseReason::none;  ///< Only the last record has a reason.
  std::uint8_t unused[6] = {};
};
static_assert(std::has_unique_object_representations_v<RecordHead>, "padding would be sent");

}  // namespace transduct::detail::comm
