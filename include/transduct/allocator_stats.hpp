// What an Allocator tells of its memory. A block counts with its size rounded up to 256 bytes.
#pragma once

#include <cstdint>

namespace transduct {

struct AllocatorStats {
  std::uint64_t allocated = 0;  ///< Bytes in blocks that have a reference.
  std::uint64_t reserved = 0;   ///< Bytes held from the system or the upstream.
  std::uint64_t peak_allocated = 0;
  std::uint64_t peak_reserved = 0;
  std::uint64_t pending = 0;  ///< Bytes released, but not yet ordered before their pool's stream.
  std::uint64_t adopted = 0;  ///< Bytes of outside memory, which no other field counts.
  std::uint64_t moved = 0;    ///< Bytes of free pages that were moved to another address, ever.
  std::uint64_t allocations = 0;
  /// Last releases on the stream that owns the memory, which may reuse it at once.
  std::uint64_t birth_recycles = 0;
  /// Last releases on another stream, which may reuse the memory until it returns to its owner.
  std::uint64_t borrow_recycles = 0;
  /// Other releases that end a stream's references, after which it can't reuse the block yet.
  std::uint64_t local_recycles = 0;
  std::uint64_t homecomings = 0;  ///< Pending blocks that went back to their stream's pool.
  std::uint64_t waits = 0;        ///< Requests that waited at the limit.
  std::uint64_t failures = 0;     ///< Requests that found no memory.
};

struct StreamStats {
  std::uint64_t stream = 0;     ///< Its `Stream::id`.
  std::uint64_t allocated = 0;  ///< Bytes in the live blocks that were allocated on it.
  std::uint64_t peak_allocated = 0;
  std::uint64_t cached = 0;    ///< Free bytes in its pool.
  std::uint64_t borrowed = 0;  ///< Free bytes of other pools that it may reuse.
  std::uint64_t allocations = 0;
  /// These three count the stream's own releases, by the kinds that AllocatorStats describes.
  std::uint64_t birth_recycles = 0;
  std::uint64_t borrow_recycles = 0;
  std::uint64_t local_recycles = 0;
};

/// The values are those of the C `transduct_action`.
enum class AllocatorAction {
  allocate = 0,  ///< A block, and its first reference.
  share = 1,
  release = 2,
  free = 3,  ///< Follows the release of a block's last reference.
  reserve = 4,
  unreserve = 5,
  out_of_memory = 6,
};

struct AllocatorRecord {
  AllocatorAction action = AllocatorAction::allocate;
  std::uint64_t stream = 0;
  std::uint64_t address = 0;
  std::uint64_t nbytes = 0;
  std::uint64_t time_us = 0;  ///< Since the Unix epoch.
};

}  // namespace transduct
