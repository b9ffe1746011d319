// The pools' locks, and making and retiring pools as streams come and go.
#include "memory/policy.hpp"

namespace transduct::detail {
namespace {

std::atomic<std::uint64_t> last_id{0};

}  // namespace

Policy::Policy(Device device, std::unique_ptr<DevicePool> device_pool,
               std::function<void(void*, std::size_t)> on_leak)
    : id_(++last_id),
      device_(device),
      device_pool_(std::move(device_pool)),
      recorder_(device_pool_->recorder()),
      on_leak_(std::move(on_leak)) {
  device_pool_->run_unlocked = std::bind_front(&Policy::run_unlocked, this);
}

Policy::GlobalLock::~GlobalLock() {
  std::vector<std::function<void()>> deleters;
  deleters.swap(policy_.due_deleters_);
  policy_.unlock_all();
  for (const auto& deleter : deleters) deleter();
}

void Policy::lock_all() {
  mutex_.lock();
  for (const auto& pool : all_pools_) lock_pool(*pool);
}

void Policy::unlock_all() {
  unlock_pools();
  mutex_.unlock();
}

/// Drops the global lock and the pools' locks while `call` runs, and then takes them again. Other
/// threads may change anything in the allocator meanwhile.
void Policy::run_unlocked(const std::function<void()>& call) {
  const std::vector<StreamPool*> were_locked = locked_pools_;
  const auto lock_again = [&] {
    mutex_.lock();
    for (StreamPool* pool : were_locked) lock_pool(*pool);
  };
  unlock_all();
  try {
    call();
  } catch (...) {
    lock_again();
    throw;
  }
  lock_again();
}

/// Locks `pool` until the GlobalLock ends, unless it is locked already, and returns it.
StreamPool& Policy::lock_pool(StreamPool& pool) {
  if (!pool.locked_globally) {
    locked_pools_.push_back(&pool);
    pool.lock.lock();
    pool.locked_globally = true;
    pool.merge_queued();
  }
  return pool;
}

/// Unlocks the pools that `lock_pool` has locked, so that their fast paths can run again.
void Policy::unlock_pools(const StreamPool* except) {
  std::erase_if(locked_pools_, [&](StreamPool* pool) {
    if (pool == except) return false;
    pool->locked_globally = false;
    pool->lock.unlock();
    return true;
  });
}

/// The stream's pool, locked until the GlobalLock ends. It is made on first use.
StreamPool& Policy::pool_of(Timeline& timeline) {
  if (StreamPool* const cached = pool_cache_.find(timeline)) return lock_pool(*cached);
  if (!pools_.contains(timeline.id())) {
    retire_pools();
    if (spare_pools_.empty()) {
      all_pools_.push_back(std::make_unique<StreamPool>());
      spare_pools_.push_back(all_pools_.back().get());
    }
    StreamPool& fresh = lock_pool(*spare_pools_.back());
    pools_.emplace(timeline.id(), &fresh);
    spare_pools_.pop_back();
    fresh.assign(timeline.shared_from_this());
    fresh.recording = recorder_.active();
  }
  StreamPool& pool = lock_pool(*pools_.at(timeline.id()));
  pool_cache_.insert(pool);
  return pool;
}

/// Empties the pools of destroyed streams, as far as their work is complete, and keeps each pool
/// that is then empty for a future stream.
void Policy::retire_pools() {
  std::erase_if(pools_, [&](const auto& entry) {
    StreamPool& pool = *entry.second;
    if (!pool.timeline()->closed()) return false;
    return_free_blocks(pool, 0);
    if (!pool.empty()) return false;
    totals_.allocations += pool.stats.allocations;
    totals_.birth_recycles += pool.stats.birth_recycles;
    totals_.borrow_recycles += pool.stats.borrow_recycles;
    totals_.local_recycles += pool.stats.local_recycles;
    spare_quota_ += pool.quota;
    pool.quota = 0;
    pool_cache_.erase(pool);
    pool.assign(nullptr);
    spare_pools_.push_back(&pool);
    return true;
  });
}

/// Makes room for `bytes` more in the pool's quota. Quotas keep the allocator's peak exact without
/// a counter that every fast path would have to write. They never sum to more than the peak so far,
/// so an allocation within its pool's quota can't set a new peak. When the spare quota is too
/// small, this takes back what the pools are not using, and raises the peak by whatever is still
/// lacking.
void Policy::raise_quota(StreamPool& pool, std::size_t bytes) {
  const std::size_t needed = pool.stats.allocated + bytes;
  if (needed <= pool.quota) return;
  if (needed > pool.quota + spare_quota_) {
    for (const auto& [id, other] : pools_) {
      spare_quota_ += lock_pool(*other).quota - other->stats.allocated;
      other->quota = other->stats.allocated;
    }
    if (bytes > spare_quota_) {
      totals_.peak_allocated += bytes - spare_quota_;
      spare_quota_ = bytes;
    }
  }
  // The pool gets half of what is left over, and the other pools may claim the rest.
  const std::size_t left = pool.quota + spare_quota_ - needed;
  spare_quota_ = left / 2;
  pool.quota = needed + left - spare_quota_;
}

/// Moves free blocks whose uses are complete from `pool` to the device pool. It looks at the
/// `count` largest blocks of at least `smallest` bytes. If `smallest` is not 0, it skips a block
/// that can't help to free a page, because the block holds no whole page and has other blocks on
/// both sides.
void Policy::return_free_blocks(StreamPool& pool, std::size_t smallest, std::size_t count) {
  std::vector<Node*> nodes;
  std::uint64_t last = 0;
  lock_pool(pool).bins().descend([&](Node* node) {
    // A bin is not sorted, so the walk goes on to the end of the bin of `smallest`.
    if (node->size < smallest) return node->bin >= SizeBins::bin_of(smallest);
    if (smallest > 0 && node->left->state != Node::State::sentinel &&
        node->right->state != Node::State::sentinel &&
        !whole_pages(node->range(), device_pool_->granule())) {
      return true;
    }
    nodes.push_back(node);
    last = std::max(last, node->position);
    return nodes.size() < count;
  });
  pool.timeline()->poll(last);
  for (Node* node : nodes) {
    if (node->position > pool.timeline()->finished()) continue;
    device_pool_->give(pool.remove(pool.take_front(node, node->size)));
  }
}

void Policy::trim() {
  const GlobalLock lock(*this);
  reclaim();
  for (const auto& [id, pool] : pools_) return_free_blocks(*pool, 0);
  retire_pools();
  unlock_pools();
  device_pool_->trim();
  peak_demand_ = 0;
}

}  // namespace transduct::detail
