#include "comm/matching/peer_link.hpp"

#include <bit>

namespace transduct::detail::comm {
namespace {

using Kind = Packet::Kind;

/// Credit goes back in portions of this size, so that few packets are spent on it.
constexpr std::uint64_t credit_portion = most_credit / 8;

/// Returns the payload of the slot that this end of `ring` publishes or releases next. Its place
/// depends on its length, since a short payload lies in the slot itself.
std::byte* payload_of(const Ring& ring, std::size_t bytes) {
  return ring.memory() + ring.offset_of_payload(ring.passed(), bytes);
}

/// Whether the receive `message` expects the count and the dtype that were sent.
bool fits(const Packet& packet, const Message& message) {
  return packet.count == message.count && packet.element == message.element;
}

void require_valid(bool valid, const Packet& packet) {
  if (valid) return;
  fail(ErrorCode::runtime, "corrupt header: kind ", static_cast<int>(packet.kind), ", count ",
       packet.count, ", ", packet.bytes, " bytes");
}

}  // namespace

void finish_transfer(Transfer& transfer, const std::string& problem, const Doorbell& own_doorbell) {
  if (!problem.empty()) {
    transfer.failure = std::make_shared<Failure>();
    transfer.failure->message = transfer.message.describe() + ": " + problem;
  }
  transfer.done.store(true);
  own_doorbell.ring(doorbell_bits::all_queues);
}

PeerLink::PeerLink(Channel& channel, Unmatched& unmatched)
    : channel_(channel),
      unmatched_(unmatched),
      direct_(channel.direct_if_used()),
      outgoing_(channel.segment.ring(channel.ends.rank, channel.ends.peer)),
      incoming_(channel.segment.ring(channel.ends.peer, channel.ends.rank)) {}

bool PeerLink::is_busy() const {
  return !unwritten_.empty() || !requested_.empty() || !sending_.transfers.empty() ||
         !unacknowledged_.empty() || !receiving_.transfers.empty() ||
         (arriving_ && arriving_->receive);
}

bool PeerLink::has_lost_peer() const {
  return !ending_.empty() && channel_.health.departure() != CloseReason::closed;
}

void PeerLink::send(std::shared_ptr<Transfer> transfer) {
  if (!ending_.empty()) return finish(*transfer, ending_);
  const Message& message = transfer->message;
  Packet packet{.count = message.count, .tag = message.tag, .element = message.element};
  const std::uint64_t bytes = message.bytes();
  if (bytes <= eager_limit && eager_cost(bytes) <= credit_) {
    credit_ -= eager_cost(bytes);
    unwritten_.push_back({packet, std::move(transfer)});
    return;
  }
  while (requested_.contains(next_number_)) ++next_number_;
  packet.kind = Kind::request_to_send;
  packet.number = next_number_;
  requested_[next_number_] = std::move(transfer);
  unwritten_.push_back({packet, nullptr});
}

void PeerLink::deliver(const Packet& packet, std::byte* data, std::shared_ptr<Transfer> receive) {
  const bool wanted = fits(packet, receive->message);
  receive->sender = peer();
  if (packet.kind == Kind::request_to_send) {
    const Kind reply = wanted ? Kind::clear_to_send : Kind::reject;
    unwritten_.push_back({{.number = packet.number, .kind = reply}, nullptr});
    if (wanted) return receiving_.transfers.push_back(std::move(receive));
  } else if (wanted) {
    copy_piece(receive->message, 0, packet.bytes, data);
  }
  conclude(packet, *receive);
}

/// Ends a receive whose message has been copied, or has another count or dtype. An eager message's
/// credit goes back to the sender.
void PeerLink::conclude(const Packet& packet, Transfer& receive) {
  if (packet.kind == Kind::eager) {
    owed_credit_ += eager_cost(packet.bytes);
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

bool PeerLink::advance() {
  if (!ending_.empty()) return false;
  Health& health = channel_.health;
  // The departure is read before the ring, so that no packet which the peer published before it
  // left is missed. The loop below reads a whole ring, and so all of those packets.
  const bool departed = health.departure() != CloseReason::none;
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
    health.break_off(CloseReason::failed, error.what());
  }
  const bool acknowledged = finish_acknowledged(channel_.delivered);
  if (health.is_broken()) {
    end(health.reason());
  } else if (departed) {
    end(health.describe_departure());
  }
  return !ending_.empty() || acknowledged || incoming_.passed() != read ||
         outgoing_.passed() != written;
}

/// Ends the sends that lie within the ring's first `packets`, and returns whether there were any.
bool PeerLink::finish_acknowledged(std::uint64_t packets) {
  const std::size_t before = unacknowledged_.size();
  while (!unacknowledged_.empty() && unacknowledged_.front().packets <= packets) {
    finish(*unacknowledged_.front().send);
    unacknowledged_.pop_front();
  }
  return unacknowledged_.size() != before;
}

void PeerLink::break_off(CloseReason why, const std::string& reason) {
  channel_.health.break_off(why, reason);
  advance();
}

/// Fills and publishes one slot: with the first unwritten packet or, if there is none, with data.
void PeerLink::write_packet() {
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
      first.packet.kind = Kind::eager_rest;
    }
    if (!first.send || first.offset == first.send->message.bytes()) {
      next.send = std::move(first.send);
      unwritten_.pop_front();
    }
  }
  slot.header = std::bit_cast<Header>(next.packet);
  outgoing_.publish();
  channel_.ends.peer_doorbell.ring(doorbell_bits::all_queues);
  if (!next.send) return;
  if (channel_.ends.proxy == nullptr) return finish(*next.send);
  unacknowledged_.push_back({std::move(next.send), outgoing_.passed()});
}

/// Copies a piece of a message to or from `slot`. A send's slot is the next to be published.
void PeerLink::copy_piece(const Message& message, std::uint64_t offset, std::size_t bytes,
                          std::byte* slot) {
  if (bytes == 0) return;
  const Copy copy{message.data, message.layout.get(), offset, bytes, slot, message.sending};
  if (message.sending && direct_ != nullptr && direct_->try_to_add(outgoing_.passed(), copy))
    return;
  copy_on_host(copy);
}

/// Checks the packet in the next slot, acts on it, and releases the slot.
void PeerLink::read_packet() {
  Slot& slot = incoming_.slot(incoming_.passed());
  const auto packet = std::bit_cast<Packet>(slot.read_header());
  require_valid(packet.kind <= Kind::credit && packet.bytes <= incoming_.chunk_bytes() &&
                    is_valid_size(packet.count, packet.element),
                packet);
  require_valid(arriving_.has_value() == (packet.kind == Kind::eager_rest), packet);
  std::byte* const payload = payload_of(incoming_, packet.bytes);
  switch (packet.kind) {
    case Kind::eager:
      take_eager(packet, payload);
      break;
    case Kind::eager_rest:
      take_chunk(payload, packet.bytes);
      break;
    case Kind::request_to_send:
      require_valid(packet.bytes == 0, packet);
      announce(packet, payload);
      break;
    case Kind::clear_to_send:
    case Kind::reject:
      take_reply(packet);
      break;
    case Kind::data: {
      require_valid(!receiving_.transfers.empty() && packet.bytes == next_chunk_bytes(receiving_),
                    packet);
      const std::shared_ptr<Transfer> receive = receiving_.transfers.front();
      move_chunk(receiving_, payload, packet.bytes);
      if (receiving_.offset != 0) break;
      has_arrival_ = true;
      finish(*receive);
      break;
    }
    case Kind::credit:
      require_valid(packet.count <= most_credit - credit_, packet);
      credit_ += packet.count;
      break;
  }
  incoming_.release();
  channel_.ends.peer_doorbell.ring(doorbell_bits::all_queues);
}

/// Takes the first chunk of an eager message.
void PeerLink::take_eager(Packet packet, std::byte* payload) {
  const std::uint64_t total = packet.count * elements[packet.element].size;
  require_valid(
      total <= eager_limit && packet.bytes == chunk_of(total) && eager_cost(total) <= peer_credit_,
      packet);
  peer_credit_ -= eager_cost(total);
  if (packet.bytes == total) {
    has_arrival_ = true;
    return announce(packet, payload);
  }
  packet.bytes = total;
  arriving_ = Arrival{packet, match(packet), {}, 0};
  if (!arriving_->receive) arriving_->data.reserve(total);
  take_chunk(payload, chunk_of(total));
}

/// Copies a chunk of the eager message that is arriving, to its receive or else to a buffer.
void PeerLink::take_chunk(std::byte* payload, std::uint32_t bytes) {
  if (!arriving_) return;  // Both callers have made sure of an arrival, so this never happens.
  auto& [packet, receive, data, offset] = *arriving_;
  require_valid(bytes == chunk_of(packet.bytes - offset), packet);
  if (!receive) {
    data.insert(data.end(), payload, payload + bytes);
  } else if (fits(packet, receive->message)) {
    copy_piece(receive->message, offset, bytes, payload);
  }
  offset += bytes;
  if (offset < packet.bytes) return;
  has_arrival_ = true;
  if (receive) {
    conclude(packet, *receive);
  } else if (auto posted_since = match(packet)) {
    deliver(packet, data.data(), std::move(posted_since));
  } else {
    unmatched_.unexpected.add(packet.tag, peer(), {packet, std::move(data)});
  }
  arriving_.reset();
}

/// Takes the oldest posted receive for this message, if there is one.
std::shared_ptr<Transfer> PeerLink::match(const Packet& packet) {
  auto posted = unmatched_.posted.take(packet.tag, peer());
  if (!posted) return nullptr;
  posted->item->sender = peer();
  return std::move(posted->item);
}

/// Delivers a request to send, or an eager message of one chunk, or else keeps it as unexpected.
void PeerLink::announce(const Packet& packet, std::byte* data) {
  if (auto receive = match(packet)) {
    deliver(packet, data, std::move(receive));
  } else {
    unmatched_.unexpected.add(packet.tag, peer(), {packet, {data, data + packet.bytes}});
  }
}

void PeerLink::take_reply(const Packet& reply) {
  auto request = requested_.extract(reply.number);
  require_valid(!request.empty(), reply);
  // The receiver reports the mismatch, so a rejected send succeeds.
  if (reply.kind == Kind::reject) return finish(*request.mapped());
  sending_.transfers.push_back(std::move(request.mapped()));
}

std::uint32_t PeerLink::next_chunk_bytes(const DataQueue& accepted) const {
  return chunk_of(accepted.transfers.front()->message.bytes() - accepted.offset);
}

std::uint32_t PeerLink::chunk_of(std::uint64_t bytes_left) const {
  return std::min<std::uint64_t>(bytes_left, outgoing_.chunk_bytes());
}

/// Copies the next chunk of the first message of `accepted`. After the last chunk, the message is
/// removed and the offset is 0.
void PeerLink::move_chunk(DataQueue& accepted, std::byte* payload, std::uint32_t bytes) {
  const Message& message = accepted.transfers.front()->message;
  copy_piece(message, accepted.offset, bytes, payload);
  accepted.offset += bytes;
  if (accepted.offset < message.bytes()) return;
  accepted.transfers.pop_front();
  accepted.offset = 0;
}

/// Fails every transfer of this link, which will never move again.
void PeerLink::end(const std::string& reason) {
  ending_ = reason;
  if (direct_ != nullptr) direct_->stage_unread();  // The users get their arrays back.
  // A peer may close as soon as it has a message, and that news may overtake its ack. So a send
  // that is in the ring succeeds if the peer has closed, as it does on one host.
  const Health& health = channel_.health;
  const bool has_closed = !health.is_broken() && health.departure() == CloseReason::closed;
  const std::string problem = has_closed ? "" : reason;
  for (const auto& sent : std::exchange(unacknowledged_, {})) finish(*sent.send, problem);
  for (const Outgoing& outgoing : std::exchange(unwritten_, {})) {
    if (outgoing.send) finish(*outgoing.send, reason);
  }
  for (const auto& [number, send] : std::exchange(requested_, {})) finish(*send, reason);
  if (arriving_ && arriving_->receive) finish(*arriving_->receive, reason);
  arriving_.reset();
  for (DataQueue* accepted : {&sending_, &receiving_}) {
    for (const auto& transfer : std::exchange(accepted->transfers, {})) finish(*transfer, reason);
  }
}

void PeerLink::finish(Transfer& transfer, const std::string& problem) const {
  finish_transfer(transfer, problem, channel_.ends.own_doorbell);
}

}  // namespace transduct::detail::comm
