// One direction of a channel: a fixed ring of slots, with two signals. The writer says "data
// ready" by a slot's sequence number, and the reader says "slot free" by a count. Each side keeps
// its own position, so no value that the other wrote is ever used as an index.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "comm/message/element.hpp"
#include "runtime/cache_line.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::comm {

/// Goes with every chunk of a message.
struct Header {
  std::uint64_t count = 0;
  std::int32_t tag = 0;
  std::uint32_t bytes = 0;  ///< Of this chunk.
  Element element = 0;
  std::uint8_t first = 0;
  std::uint8_t on_device = 0;    ///< The chunk lies in device staging, not in the slot.
  std::uint8_t unused_byte = 0;  // An array here would keep a Header out of registers.
  std::uint32_t unused_word = 0;

  friend bool operator==(const Header&, const Header&) = default;
};

/// The start of a slot. A short message fits in its first cache line, with its sequence.
struct Slot {
  std::atomic<std::uint64_t> sequence;  ///< One more than the number of the chunk in it.
  Header header;
  std::byte short_payload[32];

  static constexpr std::size_t long_payload = cache_line_pair;  ///< Where a longer one starts.

  static constexpr std::size_t payload_offset(std::size_t bytes) {
    return bytes <= sizeof short_payload ? offsetof(Slot, short_payload) : long_payload;
  }

  /// A private copy, which the peer can't change after it has been checked.
  Header read_header() const {
    Header copy;
    std::memcpy(&copy, &header, sizeof copy);
    asm volatile("" : "+m"(copy));
    return copy;
  }
};
static_assert(sizeof(Slot) == cache_line);

/// One end of a ring. Chunks are numbered from 0 for as long as the channel lives. Both signals are
/// sequentially consistent, as the protocol of Doorbell requires.
class Ring {
 public:
  static constexpr std::uint64_t slots = 32;

  static constexpr std::size_t size(std::size_t chunk_bytes) {
    return first_slot + slots * (Slot::long_payload + chunk_bytes);
  }

  /// Where the long payloads lie.
  enum class Layout {
    apart,        ///< After all the slots, so that short messages stay within a page.
    interleaved,  ///< Each after its slot, so that the two can be sent as one piece.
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
  std::size_t offset_of_payload(std::uint64_t chunk, std::size_t bytes) const {
    if (layout_ == Layout::interleaved || bytes <= sizeof(Slot::short_payload)) {
      return offset_of(chunk) + Slot::payload_offset(bytes);
    }
    return first_slot + slots * slot_stride_ + chunk % slots * chunk_bytes_;
  }
  Slot& slot(std::uint64_t chunk) const {
    return *reinterpret_cast<Slot*>(memory_ + offset_of(chunk));
  }

  /// The writer: whether it may fill the slot of `chunk`.
  bool has_room(std::uint64_t chunk) { return chunk < freed_ + slots || chunk < freed() + slots; }

  /// The writer: how many chunks the reader has released.
  std::uint64_t freed() {
    const std::uint64_t freed = released().load();
    if (freed < freed_ || freed > passed_) {
      fail(ErrorCode::runtime, "corrupt ring: ", freed, " slots freed of ", passed_, " filled");
    }
    freed_ = freed;
    return freed;
  }

  /// The writer: hands the oldest filled slot over.
  void publish() {
    Slot& filled = slot(passed_);
    ++passed_;
    filled.sequence.store(passed_);
  }

  /// The sequence number that the slot of `chunk` has until that chunk is published.
  static std::uint64_t sequence_before(std::uint64_t chunk) {
    return chunk < slots ? 0 : chunk + 1 - slots;
  }

  /// The reader: whether `chunk` is in its slot.
  bool has_arrived(std::uint64_t chunk) const {
    if (chunk == passed_ + slots) return false;
    const std::uint64_t sequence = slot(chunk).sequence.load();
    if (sequence == chunk + 1) return true;
    if (sequence != sequence_before(chunk)) {
      fail(ErrorCode::runtime, "corrupt ring: sequence number ", sequence, " for chunk ", chunk);
    }
    return false;
  }

  /// The reader: hands the oldest emptied slot back.
  void release() {
    ++passed_;
    released().store(passed_);
  }

 private:
  static constexpr std::size_t first_slot = cache_line_pair;  // After the count of free slots.

  std::atomic<std::uint64_t>& released() const {
    return *reinterpret_cast<std::atomic<std::uint64_t>*>(memory_);
  }

  std::byte* memory_;
  std::size_t chunk_bytes_;
  Layout layout_;
  std::size_t slot_stride_;
  std::uint64_t passed_ = 0;
  std::uint64_t freed_ = 0;  // As last read, so that the reader's cache line is rarely touched.
};

}  // namespace transduct::detail::comm
