#pragma once

#include <sys/uio.h>

#include <span>

#include "comm/tcp/record.hpp"

namespace transduct::detail::comm {

/// Reads a channel's records from its socket into the incoming ring, and never blocks.
class RecordReader {
 public:
  RecordReader(const Descriptor& socket, FarEnds& rings) : socket_(socket), rings_(rings) {}
  RecordReader(const RecordReader&) = delete;

  /// Reads from the socket once. Throws if a record is corrupt, and must then not be called again.
  void read() {
    // What follows the part that we expect goes to a buffer. So a short record takes one system
    // call, and little of a long one is copied twice.
    std::byte ahead[read_ahead_bytes];
    const iovec pieces[] = {{unfilled_.data(), unfilled_.size()}, {ahead, sizeof ahead}};
    const ssize_t count = readv(socket_.get(), pieces, std::size(pieces));
    if (count <= 0) {
      has_ended_ = count == 0 || errno != EAGAIN;
      if (count < 0 && has_ended_) error_ = errno;
      return;
    }
    const std::size_t in_place = std::min<std::size_t>(count, unfilled_.size());
    note_filled(in_place);
    for (std::span rest(ahead, count - in_place); !rest.empty() && !has_ended_;) {
      const std::size_t bytes = std::min(rest.size(), unfilled_.size());
      std::memcpy(unfilled_.data(), rest.data(), bytes);
      rest = rest.subspan(bytes);
      note_filled(bytes);
    }
  }

  /// Whether the stream has ended, with or without a last record.
  bool has_ended() const { return has_ended_; }
  /// The reason in the peer's last record, or `none`.
  CloseReason why_peer_left() const { return why_peer_left_; }
  /// The errno that ended the reading, or 0.
  int error() const { return error_; }

 private:
  static constexpr std::size_t read_ahead_bytes = 8 << 10;

  /// Notes that `bytes` more of the current head or payload are in place, and acts on a whole one.
  void note_filled(std::size_t bytes) {
    unfilled_ = unfilled_.subspan(bytes);
    if (!unfilled_.empty()) return;
    if (!is_in_payload_) take_head();
    if (!unfilled_.empty()) return;
    if (std::exchange(is_in_payload_, false)) rings_.publish_arrival();
    unfilled_ = head_bytes();
  }

  /// Acts on `head_`. If it announces a chunk, `unfilled_` becomes the place of the payload.
  void take_head() {
    const bool is_chunk = head_.kind == RecordHead::Kind::chunk;
    const bool is_last = head_.kind == RecordHead::Kind::last;
    Ring& ring = rings_.incoming;
    const std::uint64_t chunk = ring.passed();
    const std::size_t bytes = head_.header.bytes;
    if (head_.kind > RecordHead::Kind::last || is_last != (head_.why != CloseReason::none) ||
        bytes > (is_chunk ? ring.chunk_bytes() : 0) || (is_chunk && !ring.has_room(chunk))) {
      fail(ErrorCode::runtime, "corrupt header: a record of kind ", static_cast<int>(head_.kind),
           " with ", bytes, " bytes");
    }
    rings_.take_ack(head_.ack);
    if (is_chunk) {
      ring.slot(chunk).header = head_.header;
      unfilled_ = {ring.memory() + ring.offset_of_payload(chunk, bytes), bytes};
      is_in_payload_ = true;
    } else if (is_last) {
      why_peer_left_ = head_.why;
      has_ended_ = true;
    }
  }

  std::span<std::byte> head_bytes() { return std::as_writable_bytes(std::span(&head_, 1)); }

  const Descriptor& socket_;
  FarEnds& rings_;
  RecordHead head_;
  bool is_in_payload_ = false;
  // The part of `head_`, or of a slot's payload, that the next bytes of the stream belong in.
  std::span<std::byte> unfilled_ = head_bytes();
  bool has_ended_ = false;
  CloseReason why_peer_left_ = CloseReason::none;
  int error_ = 0;
};

}  // namespace transduct::detail::comm
