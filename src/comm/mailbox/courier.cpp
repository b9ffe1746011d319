#include "comm/mailbox/courier.hpp"

#include <bit>

namespace transduct::detail::comm {
namespace {

using Kind = Packet::Kind;

/// Credit goes back in portions of this size, so that few packets are spent on it.
constexpr std::uint64_t credit_portion = most_credit / 8;

/// Of the slot that this end of `ring` passes next.
std::byte* payload_of(const Ring& ring, std::size_t bytes) {
  return ring.memory() + ring.offset_of_payload(ring.passed(), bytes);
}

void copy_piece(const Message& message, std::uint64_t offset, std::size_t bytes, std::byte* slot) {
  if (bytes == 0) return;
  copy_on_host({message.data, message.layout.get(), offset, bytes, slot, message.sending});
}

bool fits(const Packet& packet, const Message& message) {
  return packet.count == message.count && packet.element == message.element;
}

void require_sound(bool sound, const Packet& packet) {
  if (sound) return;
  fail(ErrorCode::runtime, "corrupt header: kind ", static_cast<int>(packet.kind), ", count ",
       packet.count, ", ", packet.bytes, " bytes");
}

}  // namespace

void finish_letter(Transfer& transfer, const std::string& problem, const Bell& own_bell) {
  if (!problem.empty()) {
    transfer.failure = std::make_shared<Failure>();
    transfer.failure->message = transfer.message.describe() + ": " + problem;
  }
  transfer.done.store(true);
  own_bell.ring(bell_bits::all_lanes);
}

Courier::Courier(Channel& channel, Unmatched& unmatched)
    : channel_(channel),
      unmatched_(unmatched),
      outgoing_(channel.segment.ring(channel.ends.rank, channel.ends.peer)),
      incoming_(channel.segment.ring(channel.ends.peer, channel.ends.rank)) {}

bool Courier::is_busy() const {
  return !unwritten_.empty() || !offered_.empty() || !sending_.transfers.empty() ||
         !receiving_.transfers.empty() || (arriving_ && arriving_->receive);
}

bool Courier::has_lost_peer() const {
  return !ending_.empty() && channel_.health.departure() != Farewell::closed;
}

void Courier::send(std::shared_ptr<Transfer> transfer) {
  if (!ending_.empty()) return finish(*transfer, ending_);
  const Message& message = transfer->message;
  Packet packet{.count = message.count, .tag = message.tag, .element = message.element};
  const std::uint64_t bytes = message.bytes();
  if (bytes <= longest_whole && cost_of_whole(bytes) <= credit_) {
    credit_ -= cost_of_whole(bytes);
    unwritten_.push_back({packet, std::move(transfer)});
    return;
  }
  while (offered_.contains(offers_)) ++offers_;
  packet.kind = Kind::offer;
  packet.number = offers_;
  offered_[offers_] = std::move(transfer);
  unwritten_.push_back({packet, nullptr});
}

void Courier::deliver(const Packet& packet, std::byte* data, std::shared_ptr<Transfer> receive) {
  const bool wanted = fits(packet, receive->message);
  receive->sender = peer();
  if (packet.kind == Kind::offer) {
    const Kind answer = wanted ? Kind::accept : Kind::decline;
    unwritten_.push_back({{.number = packet.number, .kind = answer}, nullptr});
    if (wanted) return receiving_.transfers.push_back(std::move(receive));
  } else if (wanted) {
    copy_piece(receive->message, 0, packet.bytes, data);
  }
  conclude(packet, *receive);
}

/// Ends a receive whose message has been copied or does not fit, and gives its credit back.
void Courier::conclude(const Packet& packet, Transfer& receive) {
  if (packet.kind == Kind::whole) {
    owed_credit_ += cost_of_whole(packet.bytes);
    if (owed_credit_ >= credit_portion && ending_.empty()) {
      unwritten_.push_back({{.count = owed_credit_, .kind = Kind::credit}, nullptr});
      peer_credit_ += std::exchange(owed_credit_, 0);
    }
  }
  const Message& message = receive.message;
  if (fits(packet, message)) return finish(receive);
  finish(receive, describe_mismatch(
                      {.count = packet.count, .tag = packet.tag, .element = packet.element},
                      {.count = message.count, .tag = message.tag, .element = message.element}));
}

bool Courier::advance() {
  if (!ending_.empty()) return false;
  Health& health = channel_.health;
  // Read before the ring, so that nothing which the peer wrote before it left is missed.
  const bool departed = health.departure() != Farewell::none;
  const std::uint64_t read = incoming_.passed(), written = outgoing_.passed();
  try {
    while (!health.is_broken() && incoming_.passed() < read + Ring::slots &&
           incoming_.has_arrived(incoming_.passed())) {
      read_packet();
    }
    while (!health.is_broken() && !departed && outgoing_.passed() < written + Ring::slots &&
           (!unwritten_.empty() || !sending_.transfers.empty()) &&
           outgoing_.has_room(outgoing_.passed())) {
      write_packet();
    }
  } catch (const Error& error) {
    health.break_off(Farewell::failed, error.what());
  }
  if (health.is_broken()) {
    end(health.reason());
  } else if (departed) {
    end(health.describe_departure());
  }
  return !ending_.empty() || incoming_.passed() != read || outgoing_.passed() != written;
}

void Courier::break_off(Farewell farewell, const std::string& reason) {
  channel_.health.break_off(farewell, reason);
  advance();
}

void Courier::write_packet() {
  Slot& slot = outgoing_.slot(outgoing_.passed());
  Outgoing next{{.kind = Kind::data}, nullptr};
  if (unwritten_.empty()) {
    next.packet.bytes = next_chunk_bytes(sending_);
    next.send = sending_.transfers.front();
    move_chunk(sending_, payload_of(outgoing_, next.packet.bytes), next.packet.bytes);
    if (sending_.offset != 0) next.send = nullptr;
  } else {
    Outgoing& first = unwritten_.front();
    next.packet = first.packet;
    if (first.send) {
      const Message& message = first.send->message;
      const std::uint32_t bytes = chunk_of(message.bytes() - first.offset);
      copy_piece(message, first.offset, bytes, payload_of(outgoing_, bytes));
      next.packet.bytes = bytes;
      first.offset += bytes;
      first.packet.kind = Kind::rest;
    }
    if (!first.send || first.offset == first.send->message.bytes()) {
      next.send = std::move(first.send);
      unwritten_.pop_front();
    }
  }
  slot.header = std::bit_cast<Header>(next.packet);
  outgoing_.publish();
  channel_.ends.peer_bell.ring(bell_bits::all_lanes);
  if (next.send) finish(*next.send);
}

void Courier::read_packet() {
  Slot& slot = incoming_.slot(incoming_.passed());
  const auto packet = std::bit_cast<Packet>(slot.read_header());
  require_sound(packet.kind <= Kind::credit && packet.bytes <= incoming_.chunk_bytes() &&
                    is_valid_size(packet.count, packet.element),
                packet);
  require_sound(arriving_.has_value() == (packet.kind == Kind::rest), packet);
  std::byte* const payload = payload_of(incoming_, packet.bytes);
  switch (packet.kind) {
    case Kind::whole:
      take_whole(packet, payload);
      break;
    case Kind::rest:
      take_chunk(payload, packet.bytes);
      break;
    case Kind::offer:
      require_sound(packet.bytes == 0, packet);
      announce(packet, payload);
      break;
    case Kind::accept:
    case Kind::decline:
      take_answer(packet);
      break;
    case Kind::data: {
      require_sound(!receiving_.transfers.empty() && packet.bytes == next_chunk_bytes(receiving_),
                    packet);
      const std::shared_ptr<Transfer> receive = receiving_.transfers.front();
      move_chunk(receiving_, payload, packet.bytes);
      if (receiving_.offset == 0) finish(*receive);
      break;
    }
    case Kind::credit:
      require_sound(packet.count <= most_credit - credit_, packet);
      credit_ += packet.count;
      break;
  }
  incoming_.release();
  channel_.ends.peer_bell.ring(bell_bits::all_lanes);
}

void Courier::take_whole(Packet packet, std::byte* payload) {
  const std::uint64_t total = packet.count * elements[packet.element].size;
  require_sound(total <= longest_whole && packet.bytes == chunk_of(total) &&
                    cost_of_whole(total) <= peer_credit_,
                packet);
  peer_credit_ -= cost_of_whole(total);
  if (packet.bytes == total) return announce(packet, payload);
  packet.bytes = total;
  arriving_ = Arrival{packet, match(packet), {}, 0};
  if (!arriving_->receive) arriving_->data.reserve(total);
  take_chunk(payload, chunk_of(total));
}

void Courier::take_chunk(std::byte* payload, std::uint32_t bytes) {
  if (!arriving_) return;
  auto& [packet, receive, data, offset] = *arriving_;
  require_sound(bytes == chunk_of(packet.bytes - offset), packet);
  if (!receive) {
    data.insert(data.end(), payload, payload + bytes);
  } else if (fits(packet, receive->message)) {
    copy_piece(receive->message, offset, bytes, payload);
  }
  offset += bytes;
  if (offset < packet.bytes) return;
  if (receive) {
    conclude(packet, *receive);
  } else if (auto posted_since = match(packet)) {
    deliver(packet, data.data(), std::move(posted_since));
  } else {
    unmatched_.early.add(packet.tag, peer(), {packet, std::move(data)});
  }
  arriving_.reset();
}

/// Takes the oldest posted receive for this message, if there is one.
std::shared_ptr<Transfer> Courier::match(const Packet& packet) {
  auto posted = unmatched_.posted.take(packet.tag, peer());
  if (!posted) return nullptr;
  posted->item->sender = peer();
  return std::move(posted->item);
}

/// For an offer, or a whole message of one chunk.
void Courier::announce(const Packet& packet, std::byte* data) {
  if (auto receive = match(packet)) {
    deliver(packet, data, std::move(receive));
  } else {
    unmatched_.early.add(packet.tag, peer(), {packet, {data, data + packet.bytes}});
  }
}

void Courier::take_answer(const Packet& answer) {
  auto offer = offered_.extract(answer.number);
  require_sound(!offer.empty(), answer);
  if (answer.kind == Kind::decline) return finish(*offer.mapped());  // The receiver has the error.
  sending_.transfers.push_back(std::move(offer.mapped()));
}

std::uint32_t Courier::next_chunk_bytes(const Flow& flow) const {
  return chunk_of(flow.transfers.front()->message.bytes() - flow.offset);
}

std::uint32_t Courier::chunk_of(std::uint64_t bytes_left) const {
  return std::min<std::uint64_t>(bytes_left, outgoing_.chunk_bytes());
}

/// After a message's last chunk, it has left the flow and the offset is 0.
void Courier::move_chunk(Flow& flow, std::byte* payload, std::uint32_t bytes) {
  const Message& message = flow.transfers.front()->message;
  copy_piece(message, flow.offset, bytes, payload);
  flow.offset += bytes;
  if (flow.offset < message.bytes()) return;
  flow.transfers.pop_front();
  flow.offset = 0;
}

void Courier::end(const std::string& reason) {
  ending_ = reason;
  for (const Outgoing& outgoing : std::exchange(unwritten_, {})) {
    if (outgoing.send) finish(*outgoing.send, reason);
  }
  for (const auto& [number, send] : std::exchange(offered_, {})) finish(*send, reason);
  if (arriving_ && arriving_->receive) finish(*arriving_->receive, reason);
  arriving_.reset();
  for (Flow* flow : {&sending_, &receiving_}) {
    for (const auto& transfer : std::exchange(flow->transfers, {})) finish(*transfer, reason);
  }
}

void Courier::finish(Transfer& transfer, const std::string& problem) const {
  finish_letter(transfer, problem, channel_.ends.own_bell);
}

}  // namespace transduct::detail::comm
