#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "memory/stream_pool.hpp"

namespace transduct::detail {

/// A set-associative cache from a stream to its pool, which the fast path reads with no lock. Only
/// the holder of the global lock writes to it. A stream whose set is full takes the slow path.
class PoolCache {
 public:
  /// The stream's pool, or null. A pool passes to a new stream when its own is gone, so a caller
  /// without the global lock checks the pool's stream again once it holds the pool's lock.
  StreamPool* find(const Timeline& stream) {
    const Slot* const set = set_of(stream);
    for (std::size_t way = 0; way < ways; ++way) {
      StreamPool* const pool = set[way].load(std::memory_order_acquire);
      if (pool != nullptr && pool->timeline() == &stream) return pool;
    }
    return nullptr;
  }

  /// Adds a pool that is not in the cache, if its set has a free slot.
  void insert(StreamPool& pool) {
    Slot* const set = set_of(*pool.timeline());
    if (Slot* const slot = std::find(set, set + ways, nullptr); slot != set + ways) {
      slot->store(&pool, std::memory_order_release);
    }
  }

  void erase(StreamPool& pool) {
    Slot* const set = set_of(*pool.timeline());
    std::replace(set, set + ways, &pool, static_cast<StreamPool*>(nullptr));
  }

 private:
  using Slot = std::atomic<StreamPool*>;
  static constexpr std::size_t ways = 4;
  static constexpr std::size_t sets = 256;

  Slot* set_of(const Timeline& stream) { return &slots_[stream.id() * ways % slots_.size()]; }

  std::array<Slot, sets * ways> slots_{};
};

}  // namespace transduct::detail
