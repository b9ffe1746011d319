#pragma once

#include <sys/socket.h>

#include "comm/tcp/record.hpp"

namespace transduct::detail::comm {

/// Writes a channel's records to its socket, and never blocks. The kernel reads a direct payload
/// from the user's array, and any other from its slot.
class RecordWriter {
 public:
  RecordWriter(Channel& channel, FarEnds& rings) : channel_(channel), rings_(rings) {}

  /// Writes records until there are none or the socket is full. Returns whether it wrote anything.
  bool write(bool flush_acks) {
    bool moved = false;
    while (!has_ended_ && (is_in_record_ || begin_record(flush_acks))) {
      const ssize_t count = write_rest();
      if (count < 0) {
        // Whatever has broken the connection, the reader first takes what has arrived, and then
        // finds the stream ended.
        if (errno != EAGAIN) end(SHUT_RDWR, errno);
        break;
      }
      moved = true;
      written_ += count;
      if (written_ < sizeof head_ + head_.header.bytes) break;
      finish_record();
    }
    return moved;
  }

  /// Writes nothing more. `how` is the argument of `shutdown`.
  void end(int how = SHUT_WR, int error = 0) {
    has_ended_ = true;
    error_ = error;
    shutdown(channel_.health.socket().get(), how);
  }

  bool has_ended() const { return has_ended_; }
  /// Whether the last `write` stopped at a full socket.
  bool is_blocked() const { return !has_ended_ && is_in_record_; }
  /// The errno that ended the writing, or 0.
  int error() const { return error_; }

 private:
  /// Chooses the next record, and returns false if there is nothing to say.
  bool begin_record(bool flush_acks) {
    // This is read before the ring, so that every chunk of a send that has ended goes out before
    // the last record.
    const bool is_leaving = channel_.health.is_broken();
    if (rings_.outgoing.has_arrived(rings_.sent)) {
      head_ = {.header = rings_.outgoing.slot(rings_.sent).header, .kind = RecordHead::Kind::chunk};
      is_direct_ = channel_.direct.has(rings_.sent);
    } else if (is_leaving) {
      head_ = {.kind = RecordHead::Kind::last, .why = channel_.health.why_broken()};
    } else if (rings_.is_ack_due(flush_acks)) {
      head_ = {.kind = RecordHead::Kind::ack};
    } else {
      return false;
    }
    head_.ack = rings_.next_ack();
    written_ = 0;
    is_in_record_ = true;
    return true;
  }

  /// Offers the socket the rest of the record, and returns the result of `sendmsg`.
  ssize_t write_rest() {
    const auto write_from = [&](const std::byte* payload) {
      const std::size_t of_head = std::min(written_, sizeof head_), of_payload = written_ - of_head;
      iovec pieces[] = {
          {reinterpret_cast<std::byte*>(&head_) + of_head, sizeof head_ - of_head},
          {const_cast<std::byte*>(payload) + of_payload, head_.header.bytes - of_payload}};
      msghdr message{};
      message.msg_iov = pieces;
      message.msg_iovlen = std::size(pieces);
      return sendmsg(channel_.health.socket().get(), &message, MSG_NOSIGNAL);
    };
    if (is_direct_) return channel_.direct.read(rings_.sent, write_from);
    const Ring& ring = rings_.outgoing;
    return write_from(ring.memory() + ring.offset_of_payload(rings_.sent, head_.header.bytes));
  }

  void finish_record() {
    is_in_record_ = false;
    if (std::exchange(is_direct_, false)) {
      channel_.direct.finish_reading(rings_.sent);
      channel_.ends.own_doorbell.ring(channel_.outgoing.doorbell_bit());
    }
    if (head_.kind == RecordHead::Kind::chunk) ++rings_.sent;
    if (head_.kind == RecordHead::Kind::last) end();
  }

  Channel& channel_;
  FarEnds& rings_;
  bool has_ended_ = false;
  int error_ = 0;

  // The record that is being written.
  bool is_in_record_ = false;
  bool is_direct_ = false;
  RecordHead head_;
  std::size_t written_ = 0;  // This counts the head's bytes too.
};

}  // namespace transduct::detail::comm
