// Statistics, records and leaks.
#include <cstdio>

#include "memory/policy.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail {

Policy::~Policy() {
  const os::InterruptionScope uninterrupted(nullptr);
  wait_for_streams();
  for (const auto& pool : all_pools_) {
    pool->each_node([&](const Node& node) {
      if (!node.live()) return;
      if (on_leak_) return on_leak_(node.address, node.size);
      std::fprintf(stderr, "transduct: block %p of %zu bytes was live when its allocator died\n",
                   static_cast<void*>(node.address), node.size);
    });
  }
  for (const auto& [node, block] : tracked_) {
    if (block.deleter) block.deleter();
  }
}

void Policy::wait_for_streams() {
  std::map<Timeline*, std::uint64_t> ends;
  for (const auto& [id, pool] : pools_) ends[pool->timeline()] = 0;
  for (const auto& [node, block] : tracked_) {
    for (const TrackedBlock::Use& use : block.uses) ends[use.stamp.timeline.get()] = 0;
  }
  for (auto& [timeline, end] : ends) end = timeline->now();
  for (const auto& end : ends) {
    os::poll_until([&] { return end.first->poll(end.second) != Progress::running; });
  }
}

/// The bytes in live blocks. Leaves the pool of every stream locked, which `stats` relies on.
std::size_t Policy::allocated() {
  std::size_t bytes = 0;
  for (const auto& [id, pool] : pools_) bytes += lock_pool(*pool).stats.allocated;
  return bytes;
}

AllocatorStats Policy::stats() {
  const GlobalLock lock(*this);
  reclaim();
  AllocatorStats stats = totals_;
  stats.allocated = allocated();
  stats.reserved = device_pool_->reserved();
  stats.peak_reserved = device_pool_->peak_reserved();
  stats.moved = device_pool_->moved();
  stats.pending = pending_.bytes();
  for (const auto& [id, pool] : pools_) {
    stats.allocations += pool->stats.allocations;
    stats.birth_recycles += pool->stats.birth_recycles;
    stats.borrow_recycles += pool->stats.borrow_recycles;
    stats.local_recycles += pool->stats.local_recycles;
  }
  return stats;
}

std::vector<StreamStats> Policy::stream_stats() {
  const GlobalLock lock(*this);
  reclaim();
  std::vector<StreamStats> all;
  for (const auto& [id, pool] : pools_) {
    StreamStats& stats = all.emplace_back(lock_pool(*pool).stats);
    pool->bins().ascend(0, [&](const Node* node) {
      stats.cached += node->size;
      return true;
    });
  }
  return all;
}

void Policy::set_recording(bool recording) {
  for (const auto& [id, pool] : pools_) lock_pool(*pool).recording = recording;
}

void Policy::start_recording(std::size_t max_records) {
  require(max_records > 0, "start_recording: max_records is 0");
  const GlobalLock lock(*this);
  set_recording(true);
  recorder_.start(max_records);
  // Record the memory that exists already, so that its later releases have a match.
  for (const Range range : device_pool_->reservations()) {
    recorder_.note(AllocatorAction::reserve, range);
  }
  for (const Snapshot::Block& block : blocks()) {
    auto action = AllocatorAction::allocate;
    for (const std::uint64_t holder : block.holders) {
      recorder_.note(action, block.range, holder);
      action = AllocatorAction::share;
    }
  }
}

void Policy::stop_recording() {
  const GlobalLock lock(*this);
  set_recording(false);
  recorder_.stop();
}

std::vector<AllocatorRecord> Policy::records() {
  const GlobalLock lock(*this);
  return {recorder_.records().begin(), recorder_.records().end()};
}

/// The live and the pending blocks of the allocator's own memory, by address.
std::vector<Snapshot::Block> Policy::blocks() {
  std::vector<Snapshot::Block> found;
  for (const auto& entry : pools_) {
    lock_pool(*entry.second).each_node([&](const Node& node) {
      if (node.state == Node::State::exclusive) found.push_back({node.range(), {entry.first}});
    });
  }
  for (const auto& [node, block] : tracked_) {
    if (block.origin == Origin::adopted || node->size == 0) continue;
    std::vector<std::uint64_t>& holders =
        found.emplace_back(Snapshot::Block{node->range()}).holders;
    for (const auto& [stamp, references] : block.uses) {
      holders.insert(holders.end(), references, stamp.timeline->id());
    }
  }
  std::ranges::sort(found, {}, [](const Snapshot::Block& block) { return block.range.address; });
  return found;
}

Snapshot Policy::snapshot() {
  const GlobalLock lock(*this);
  reclaim();
  return {device_.index,
          device_pool_->reservations(),
          blocks(),
          {recorder_.records().begin(), recorder_.records().end()}};
}

}  // namespace transduct::detail
