// A ring carries one direction of a channel, from a single writer to a single reader, without a
// lock. A message is cut into chunks, and each chunk takes one of the ring's slots in turn:
//
// 1. The writer fills a slot and *publishes* it, by storing the slot's sequence number.
// 2. The reader sees that number, empties the slot and *releases* it, by raising a shared count.
//
// Each side keeps its own position, so no value that the other process wrote is ever used as an
// index.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "comm/message/element.hpp"
#include "runtime/cache_line.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::comm {

/// Describes one chunk. `count`, `tag` and `element` are those of the whole message, and `first` is
/// 1 for the message's first chunk.
struct Header {
  std::uint64_t count = 0;
  std::int32_t tag = 0;
  std::uint32_t bytes = 0;  ///< The length of this chunk.
  Element element = 0;
  std::uint8_t first = 0;
  std::uint8_t on_device = 0;  ///< The chunk lies in device staging, not in the slot.
  std::uint8_t narrow = 0;     ///< The chunk is narrow; see Ring.
  std::uint32_t unused = 0;

  friend bool operator==(const Header&, const Header&) = default;
};

/// The first cache line of a slot. A payload of up to 32 bytes fits in it, so that a short message
/// costs the reader one cache miss.
struct Slot {
  std::atomic<std::uint64_t> sequence;  ///< One more than the number of the chunk in the slot.
  Header header;
  std::byte short_payload[32];

  /// Where, in an interleaved ring, a longer payload starts. It is also the room for a Slot.
  static constexpr std::size_t long_payload = cache_line_pair;

  static constexpr std::size_t payload_offset(std::size_t bytes) {
    return bytes <= sizeof short_payload ? offsetof(Slot, short_payload) : long_payload;
  }

  /// Returns a private copy of the header, which the peer can't change after it has been checked.
  Header read_header() const {
    Header copy;
    std::memcpy(&copy, &header, sizeof copy);
    asm volatile("" : "+m"(copy));
    return copy;
  }
};
static_assert(sizeof(Slot) == cache_line);

/// The writer's or the reader's view of a ring's memory. Chunks are numbered from 0 for as long as
/// the channel lives. Publishing and releasing are sequentially consistent, as Doorbell requires.
///
/// Each slot has a buffer for its payload. A *narrow* chunk uses one of the first few buffers
/// instead, so a rank that moves messages through many rings at once keeps them all in cache. In
/// return, fewer chunks can be in the ring at a time. An interleaved ring has no narrow chunks.
class Ring {
 public:
  static constexpr std::uint64_t slots = 32;
  static constexpr std::uint64_t narrow_buffers = 8;
  static_assert(slots % narrow_buffers == 0);

  static constexpr std::size_t size(std::size_t chunk_bytes) {
    return first_slot + slots * (Slot::long_payload + chunk_bytes);
  }

  /// Where the long payloads lie.
  enum class Layout {
    apart,        ///< Payloads come after all the slots, so that short messages stay within a page.
    interleaved,  ///< Each payload follows its slot, so that the two can be sent as one piece.
  };

  /// `memory` has `size(chunk_bytes)` bytes, all zero at first.
  Ring(std::byte* memory, std::size_t chunk_bytes, Layout layout)
      : memory_(memory),
        chunk_bytes_(chunk_bytes),
        layout_(layout),
        slot_stride_(Slot::long_payload + (layout == Layout::interleaved ? chunk_bytes : 0)) {}

  std::byte* memory() const { return memory_; }
  std::size_t chunk_bytes() const { return chunk_bytes_; }
  /// How many chunks this end has published or released.
  std::uint64_t passed() const { return passed_; }

  std::size_t offset_of(std::uint64_t chunk) const {
    return first_slot + chunk % slots * slot_stride_;
  }
  std::size_t offset_of_payload(std::uint64_t chunk, std::size_t bytes, bool narrow = false) const {
    if (layout_ == Layout::interleaved || bytes <= sizeof(Slot::short_payload)) {
      return offset_of(chunk) + Slot::payload_offset(bytes);
    }
    const std::uint64_t buffer = narrow ? chunk % narrow_buffers : chunk % slots;
    return first_slot + slots * slot_stride_ + buffer * chunk_bytes_;
  }
  Slot& slot(std::uint64_t chunk) const {
    return *reinterpret_cast<Slot*>(memory_ + offset_of(chunk));
  }

  /// Tells the writer whether it may fill the slot of `chunk`. Two chunks in the ring could share a
  /// buffer only if one is narrow, and their numbers differ by a multiple of `narrow_buffers`. So
  /// the writer stays that close to the reader for as long as a narrow chunk is in the ring.
  bool has_room(std::uint64_t chunk, bool narrow = false) {
    if (narrow) narrow_end_ = chunk + 1;
    const auto fits = [&](std::uint64_t freed) {
      return chunk < freed + (freed < narrow_end_ ? narrow_buffers : slots);
    };
    return fits(freed_) || fits(freed());
  }

  /// Tells the writer how many chunks the reader has released.
  std::uint64_t freed() {
    const std::uint64_t freed = released().load();
    if (freed < freed_ || freed > passed_) {
      fail(ErrorCode::runtime, "corrupt ring: ", freed, " slots freed of ", passed_, " filled");
    }
    freed_ = freed;
    return freed;
  }

  /// The writer calls this to hand its oldest filled slot to the reader.
  void publish() {
    Slot& filled = slot(passed_);
    ++passed_;
    filled.sequence.store(passed_);
  }

  /// The sequence number that the slot of `chunk` has until that chunk is published.
  static std::uint64_t sequence_before(std::uint64_t chunk) {
    return chunk < slots ? 0 : chunk + 1 - slots;
  }

  /// Tells the reader whether `chunk` has been published.
  bool has_arrived(std::uint64_t chunk) const {
    if (chunk == passed_ + slots) return false;
    const std::uint64_t sequence = slot(chunk).sequence.load();
    if (sequence == chunk + 1) return true;
    if (sequence != sequence_before(chunk)) {
      fail(ErrorCode::runtime, "corrupt ring: sequence number ", sequence, " for chunk ", chunk);
    }
    return false;
  }

  /// The reader calls this to hand its oldest emptied slot back to the writer.
  void release() {
    ++passed_;
    released().store(passed_);
  }

 private:
  // The memory begins with the count of released chunks, and the slots start at this offset.
  static constexpr std::size_t first_slot = cache_line_pair;

  std::atomic<std::uint64_t>& released() const {
    return *reinterpret_cast<std::atomic<std::uint64_t>*>(memory_);
  }

  std::byte* memory_;
  std::size_t chunk_bytes_;
  Layout layout_;
  std::size_t slot_stride_;
  std::uint64_t passed_ = 0;
  // The writer's last reading of the released count. It spares most reads of that cache line.
  std::uint64_t freed_ = 0;
  std::uint64_t narrow_end_ = 0;  // One more than the number of the writer's last narrow chunk.
};

}  // namespace transduct::detail::comm
