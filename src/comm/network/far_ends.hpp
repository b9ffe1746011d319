#pragma once

#include "comm/channel/channel.hpp"

namespace transduct::detail::comm {

/// How many chunks have arrived at the receiver, and how many it has released. `freed` lets the
/// sender reuse slots, and `arrived` tells it that a message can't be lost by its leaving.
struct Ack {
  std::uint64_t arrived = 0;
  std::uint64_t freed = 0;
  friend bool operator==(const Ack&, const Ack&) = default;
};

/// The ends of a channel's rings that the peer would hold if it were on this host. An endpoint
/// holds them in its place, whatever the network:
///
/// - It sends each chunk that is published in the outgoing ring.
/// - It puts each chunk that arrives in the next slot of the incoming ring, and publishes it.
/// - Its acks tell the peer's endpoint which slots have been released here, and that endpoint then
///   releases the same slots of its outgoing ring. So no chunk is sent before there is room for it.
class FarEnds {
 public:
  explicit FarEnds(Channel& channel)
      : outgoing(channel.segment.ring(channel.ends.rank, channel.ends.peer)),
        incoming(channel.segment.ring(channel.ends.peer, channel.ends.rank)),
        channel_(channel) {}

  /// Publishes the next slot of the incoming ring, which the endpoint has filled.
  void publish_arrival() {
    incoming.publish();
    channel_.ends.own_doorbell.ring(channel_.incoming.doorbell_bit());
  }

  /// Whether an ack is worth a packet of its own. With `flush_acks`, any news is.
  bool is_ack_due(bool flush_acks) {
    constexpr std::uint64_t worth_a_packet = Ring::slots / 4;
    const Ack now = current_ack();
    return flush_acks ? now != ack_sent_ : now.freed >= ack_sent_.freed + worth_a_packet;
  }

  /// Returns the current ack, which the endpoint must then send.
  Ack next_ack() { return ack_sent_ = current_ack(); }

  /// Checks an ack of the peer's, and releases the outgoing slots that it frees.
  void take_ack(const Ack& ack) {
    if (ack.arrived > sent || ack.freed > ack.arrived) {
      fail(ErrorCode::runtime, "corrupt ring: ", ack.freed, " slots freed of ", sent, " sent");
    }
    channel_.delivered = ack.arrived;
    while (outgoing.passed() < ack.freed) outgoing.release();
    channel_.ends.own_doorbell.ring(channel_.outgoing.doorbell_bit());
  }

  Ring outgoing;
  Ring incoming;
  /// How many chunks of the outgoing ring the endpoint has handed to the network.
  std::uint64_t sent = 0;

 private:
  Ack current_ack() { return {incoming.passed(), incoming.freed()}; }

  Channel& channel_;
  Ack ack_sent_;
};

}  // namespace transduct::detail::comm
