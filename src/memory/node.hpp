#pragma once

#include "memory/range.hpp"
#include "runtime/cache_line.hpp"

namespace transduct::detail {

/// The bookkeeping of one block. It is kept apart from the block's memory, which may be a GPU's. A
/// node stays with its owner, the stream pool that made it, until the allocator is destroyed. So
/// the node that a stale handle points to can always be read, and its version shows that the handle
/// is stale.
struct alignas(cache_line) Node {
  enum class State : std::uint8_t {
    spare,      ///< The node describes no block, and is ready for reuse.
    sentinel,   ///< The node marks one end of a run of adjacent blocks.
    unissued,   ///< The node was just made, and is about to become free or live.
    free,       ///< The block is in its pool's bins.
    queued,     ///< The block is free, but `put_deferred` has not merged it into the bins yet.
    exclusive,  ///< The block is live, and its one reference is held by its owner's stream.
    tracked,    ///< The block is live, and a TrackedBlock counts its references.
    pending,    ///< The block is released, but another stream may still be using it.
  };

  std::byte* address = nullptr;
  std::size_t size = 0;
  Node* left = nullptr;  ///< The neighbours in memory, or sentinels. Valid only within a pool.
  Node* right = nullptr;
  Node* next = nullptr;  ///< The next node in its bin, or in the list of spare nodes.
  union {
    Node** link = nullptr;  ///< While free: the pointer to this node in its bin.
    std::uint64_t version;  ///< While live: the serial number of the allocation in its pool.
  };
  /// A position in the timeline of the owner's stream. All uses of a free block lie before this
  /// position, and a live block was allocated at it.
  std::uint64_t position = 0;
  std::uint32_t bin = 0;  ///< While free: the index of its list in SizeBins.
  State state = State::spare;

  Range range() const { return {address, size}; }
  bool live() const { return state == State::exclusive || state == State::tracked; }
};

}  // namespace transduct::detail
