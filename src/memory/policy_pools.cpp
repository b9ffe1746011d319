// The locks, and pools as streams come and go.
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

Policy::Section::~Section() {
  std::vector<std::function<void()>> deleters;
  deleters.swap(policy_.due_deleters_);
  policy_.unlock_all();
  for (const auto& deleter : deleters) deleter();
}

void Policy::lock_all() {
  mutex_.lock();
  for (const auto& pool : all_pools_) enter(*pool);
}

void Policy::unlock_all() {
  leave_pools();
  mutex_.unlock();
}

/// Lets go of the Section's locks while `call` runs. Other calls may change anything meanwhile.
void Policy::run_unlocked(const std::function<void()>& call) {
  const std::vector<StreamPool*> entered = entered_;
  const auto lock_again = [&] {
    mutex_.lock();
    for (StreamPool* pool : entered) enter(*pool);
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

StreamPool& Policy::enter(StreamPool& pool) {
  if (!pool.entered) {
    entered_.push_back(&pool);
    pool.lock.lock();
    pool.entered = true;
    pool.merge_queued();
  }
  return pool;
}

void Policy::leave_pools(const StreamPool* kept) {
  std::erase_if(entered_, [&](StreamPool* pool) {
    if (pool == kept) return false;
    pool->entered = false;
    pool->lock.unlock();
    return true;
  });
}

/// The stream's pool, locked until the Section ends. It is made on first use.
StreamPool& Policy::pool_of(Timeline& timeline) {
  if (StreamPool* const cached = cached_pool(timeline)) return enter(*cached);
  if (!pools_.contains(timeline.id())) {
    retire_pools();
    if (spare_pools_.empty()) {
      all_pools_.push_back(std::make_unique<StreamPool>());
      spare_pools_.push_back(all_pools_.back().get());
    }
    StreamPool& fresh = enter(*spare_pools_.back());
    pools_.emplace(timeline.id(), &fresh);
    spare_pools_.pop_back();
    fresh.assign(timeline.shared_from_this());
    fresh.recording = recorder_.active();
  }
  StreamPool& pool = enter(*pools_.at(timeline.id()));
  std::atomic<StreamPool*>* const places = places_of(timeline);
  if (auto* place = std::find(places, places + cache_ways, nullptr); place != places + cache_ways) {
    place->store(&pool, std::memory_order_release);
  }
  return pool;
}

/// Empties the pools of streams that are gone, as far as their work is complete.
void Policy::retire_pools() {
  std::erase_if(pools_, [&](const auto& entry) {
    StreamPool& pool = *entry.second;
    if (!pool.timeline()->closed()) return false;
    flush(pool, 0);
    if (!pool.empty()) return false;
    totals_.allocations += pool.stats.allocations;
    totals_.birth_recycles += pool.stats.birth_recycles;
    totals_.borrow_recycles += pool.stats.borrow_recycles;
    totals_.local_recycles += pool.stats.local_recycles;
    spare_quota_ += pool.quota;
    pool.quota = 0;
    std::atomic<StreamPool*>* const places = places_of(*pool.timeline());
    std::replace(places, places + cache_ways, &pool, static_cast<StreamPool*>(nullptr));
    pool.assign(nullptr);
    spare_pools_.push_back(&pool);
    return true;
  });
}

/// Makes room for `bytes` more in the pool's quota. The quotas never sum to more than the peak, so
/// the peak is exact although a hit writes nothing that is shared.
void Policy::raise_quota(StreamPool& pool, std::size_t bytes) {
  const std::size_t needed = pool.stats.allocated + bytes;
  if (needed <= pool.quota) return;
  if (needed > pool.quota + spare_quota_) {
    for (const auto& [id, other] : pools_) {
      spare_quota_ += enter(*other).quota - other->stats.allocated;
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

/// Gives the device pool the free blocks of at least `smallest` bytes whose uses are complete,
/// among the largest `count`. Unless `smallest` is 0, only those that could help to free a page.
void Policy::flush(StreamPool& pool, std::size_t smallest, std::size_t count) {
  std::vector<Node*> nodes;
  std::uint64_t last = 0;
  enter(pool).bins().descend([&](Node* node) {
    if (node->size < smallest) return node->bin >= SizeBins::bin_of(smallest);
    if (smallest > 0 && node->left->state != Node::State::fence &&
        node->right->state != Node::State::fence &&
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
  const Section section(*this);
  settle();
  for (const auto& [id, pool] : pools_) flush(*pool, 0);
  retire_pools();
  leave_pools();
  device_pool_->trim();
  peak_demand_ = 0;
}

}  // namespace transduct::detail
