#pragma once

#include "memory/range.hpp"
#include "runtime/cache_line.hpp"

namespace transduct::detail {

/// The bookkeeping of one block, apart from its memory, which may be a device's. A node stays with
/// the stream pool that made it until the allocator dies, so a stale handle can always be checked.
struct alignas(cache_line) Node {
  enum class State : std::uint8_t {
    spare,      ///< Unused, and ready to describe another block.
    fence,      ///< A sentinel at either end of a run of adjacent blocks.
    free,       ///< In its pool's bins.
    queued,     ///< Free, but waiting in its pool to be merged.
    exclusive,  ///< Live, with one reference, of its pool's stream.
    tracked,    ///< Live, with its references in a Tracked.
    away,       ///< Released, but not yet ordered before its pool's stream.
  };

  std::byte* address = nullptr;
  std::size_t size = 0;
  Node* left = nullptr;  ///< The neighbours in memory.
  Node* right = nullptr;
  Node* next = nullptr;  ///< In its bin, or among the spare nodes.
  union {
    Node** link = nullptr;  ///< Free: what points to it in its bin.
    std::uint64_t version;  ///< Live: which allocation of its pool it is.
  };
  /// A position in the timeline of its pool's stream.
  /// Free: all uses lie before it. Live: where it was allocated.
  std::uint64_t position = 0;
  std::uint32_t bin = 0;
  State state = State::spare;

  Range range() const { return {address, size}; }
  bool live() const { return state == State::exclusive || state == State::tracked; }
};

}  // namespace transduct::detail
