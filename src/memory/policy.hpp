// The allocator's policy, which is the same for host and CUDA memory.
//
// The invariant: a stream gets memory only if every earlier use of that memory is complete, or is
// ordered before the stream's next work by an event. A stream's Timeline (runtime/timeline.hpp)
// numbers its work with positions, and knows which positions of other streams it has waited for.
//
// Memory that no block holds is in one of three places:
//   - A StreamPool caches the free blocks of one stream. That stream may reuse them at once, even
//     while its queued work still uses them, because its work runs in order.
//   - PendingBlocks has the released blocks that another stream may still be using.
//   - The DevicePool has the memory whose uses are all complete, and gets more from the system.
//
// A Node (node.hpp) describes each block. The pool that made the node is its *owner*. A block that
// the fast path can't handle, such as a shared one, also has a TrackedBlock (tracked_block.hpp).
//
// A call takes one of two paths:
//   - The fast path allocates from the stream's own pool, or releases to it a block that no other
//     stream has used. It takes that pool's spin lock alone, and is at the end of this file.
//   - The slow path does everything else. It takes the global lock first, and then the lock of each
//     pool that it touches. Only the holder of the global lock ever holds two pools' locks, so they
//     can be taken in any order without deadlock.
#pragma once

#include <map>
#include <mutex>

#include "memory/block_handle.hpp"
#include "memory/pending_blocks.hpp"
#include "memory/pool_cache.hpp"
#include "memory/snapshot.hpp"
#include "runtime/stream_state.hpp"

namespace transduct::detail {

/// The implementation of `Allocator`, whose header documents the calls of the same names.
class Policy {
 public:
  using Origin = TrackedBlock::Origin;

  Policy(Device device, std::unique_ptr<DevicePool> device_pool,
         std::function<void(void*, std::size_t)> on_leak);
  ~Policy();

  static Policy& of(Allocator& allocator) { return *allocator.policy_; }
  /// Wraps `policy` in an Allocator. Tests use this to run on simulated memory.
  static std::unique_ptr<Allocator> make_allocator(std::unique_ptr<Policy> policy);

  Device device() const { return device_; }

  /// At the memory limit, a request waits for the streams to reach the releases that are queued on
  /// them. If `may_wait` is false, the request fails instead.
  Block allocate(std::size_t nbytes, const Stream& stream, bool may_wait = true);
  /// The slow path of `allocate`. With `Origin::device_pool` the block bypasses the stream's pool.
  Block allocate_slow(std::size_t nbytes, const Stream& stream, Origin origin,
                      bool may_wait = true);
  void release(const Block& block, const Stream& stream);
  void share(const Block& block, const Stream& stream);
  /// Gives `stream` a reference, as `share` does, but does not make it wait for the allocation. The
  /// caller orders the streams, and keeps the allocating stream's reference until the use is
  /// queued.
  void share_unordered(const Block& block, const Stream& stream);
  void detach(const Block& block, const Stream& stream);
  Block adopt(Range range, std::function<void()> deleter, const Stream& stream);
  void trim();
  /// Waits for the work queued on every stream that has used the allocator. The destructor makes
  /// the same wait, but Ctrl-C can't end it there. No other thread may be using the allocator.
  void wait_for_streams();

  AllocatorStats stats();
  std::vector<StreamStats> stream_stats();
  void start_recording(std::size_t max_records);
  void stop_recording();
  std::vector<AllocatorRecord> records();
  Snapshot snapshot();

  /// The fork handlers hold every lock across a fork, so that the child finds none taken.
  void lock_all();
  void unlock_all();

 private:
  /// Holds the global lock for a scope. At the end of the scope it also unlocks the pools that
  /// `lock_pool` has locked, and only then runs the users' deleters, which may call the allocator.
  class GlobalLock {
   public:
    explicit GlobalLock(Policy& policy) : policy_(policy) { policy.mutex_.lock(); }
    ~GlobalLock();
    GlobalLock(const GlobalLock&) = delete;
    GlobalLock& operator=(const GlobalLock&) = delete;

   private:
    Policy& policy_;
  };

  /// Memory for a request: a node, or null if there is none, and the pool that made the node.
  struct Found {
    StreamPool* owner = nullptr;
    Node* node = nullptr;
  };

  // The caller of each function below holds the global lock, except for `require_supported` and
  // `release_slow`. The comments are at the definitions.

  // policy_pools.cpp: the pools' locks, and making and retiring pools as streams come and go.
  void run_unlocked(const std::function<void()>& call);
  StreamPool& lock_pool(StreamPool& pool);
  void unlock_pools(const StreamPool* except = nullptr);
  StreamPool& pool_of(Timeline& timeline);
  void retire_pools();
  void raise_quota(StreamPool& pool, std::size_t bytes);
  void return_free_blocks(StreamPool& pool, std::size_t smallest, std::size_t count = SIZE_MAX);

  // policy_search.cpp: where a request looks for memory, and what it does at the limit. A
  // `thorough` search follows a quick one that failed, and comes before any wait.
  Found search(const Stream& stream, StreamPool& pool, std::size_t bytes, Origin origin,
               bool thorough);
  Found take_pending(TrackedBlock& block, std::size_t bytes);
  Node* take_from_device(StreamPool& pool, Origin origin, DevicePool::Request request);
  bool growth_is_within_slack(std::size_t bytes);
  Node* take_from_others(StreamPool& pool, std::size_t bytes);
  void defragment(StreamPool& pool, std::size_t bytes, bool thorough);
  Block issue(StreamPool& pool, Found found, std::size_t nbytes, Origin origin);
  std::vector<Stamp> queued_releases();
  [[noreturn]] void fail_out_of_memory(std::size_t nbytes, const Timeline& timeline);

  // policy_references.cpp: each stream's references to a block, and where a released block goes.
  static void require_supported(const char* call, const Stream& stream);
  void require_live(const char* call, const Block& block);
  void require_reference(const char* call, const Block& block, const Timeline& timeline);
  TrackedBlock& track(StreamPool& owner, Node* node, StreamPool& allocating_pool);
  TrackedBlock& track(const Block& block);
  void release_slow(const Block& block, Timeline& timeline);
  void recycle(TrackedBlock& block, StreamPool& releaser);
  bool try_return(TrackedBlock& block);
  void reclaim();
  void record(AllocatorAction action, const TrackedBlock& block, const Timeline& timeline);

  // policy_reports.cpp: statistics, records and leaks.
  std::size_t allocated();
  void set_recording(bool recording);
  std::vector<Snapshot::Block> blocks();

  // The fast path reads these three members with no lock.
  const std::uint64_t id_;  // Each handle carries this id, to detect another allocator's block.
  const Device device_;
  PoolCache pool_cache_;  // All threads share this map from a stream to its pool.

  // The global lock, and what it guards.
  alignas(cache_line_pair) std::mutex mutex_;
  std::unique_ptr<DevicePool> device_pool_;
  Recorder& recorder_;
  std::function<void(void*, std::size_t)> on_leak_;
  std::vector<std::unique_ptr<StreamPool>> all_pools_;
  std::map<std::uint64_t, StreamPool*> pools_;  // The pools that have a stream, by the stream's id.
  std::vector<StreamPool*> spare_pools_;        // The retired pools, which new streams will reuse.
  std::vector<StreamPool*> locked_pools_;       // The pools that `lock_pool` has locked.
  std::unordered_map<Node*, TrackedBlock> tracked_;
  PendingBlocks pending_;
  std::vector<std::function<void()>> due_deleters_;  // ~GlobalLock runs these.
  /// The statistics that belong to no stream's pool, such as the peak and the retired pools'
  /// counts.
  AllocatorStats totals_;
  /// The part of `totals_.peak_allocated` that is in no pool's quota. See `raise_quota`.
  std::size_t spare_quota_ = 0;
  /// The most allocated plus pending bytes that the slow path has seen since the last trim.
  std::size_t peak_demand_ = 0;
};

inline Block Policy::allocate(std::size_t nbytes, const Stream& stream, bool may_wait) {
  if (device_.is_cuda()) require_supported("allocate", stream);
  Timeline& timeline = timeline_of(stream);
  StreamPool* const pool = pool_cache_.find(timeline);
  // For a request of 0 bytes the subtraction wraps round, so that request takes the slow path too.
  if (pool != nullptr && nbytes - 1 < largest_request) [[likely]] {
    const std::size_t bytes = round_up(nbytes, block_alignment);
    const std::lock_guard lock(pool->lock);
    // An allocation within the pool's quota can't set a new peak: see `raise_quota`.
    if (pool->timeline() == &timeline && !pool->recording &&
        pool->stats.allocated + bytes <= pool->quota) [[likely]] {
      if (Node* const node = pool->take(bytes)) [[likely]] {
        pool->issue(node, timeline.now());
        pool->count_allocation(bytes);
        return make_handle(id_, *pool, node, nbytes);
      }
    }
  }
  return allocate_slow(nbytes, stream, Origin::stream_pool, may_wait);
}

inline void Policy::release(const Block& block, const Stream& stream) {
  Timeline& timeline = timeline_of(stream);
  if (block.opaque[allocator_field] == id_) [[likely]] {
    StreamPool& pool = owner_of(block);
    Node* const node = node_of(block);
    __builtin_prefetch(node, 1);  // The node loads while the lock's atomic exchange runs.
    const std::lock_guard lock(pool.lock);
    if (node->state == Node::State::exclusive && node->version == block.opaque[version_field] &&
        pool.timeline() == &timeline && !pool.recording) [[likely]] {
      pool.stats.allocated -= node->size;
      // A birth recycle is a release that returns a block to the releasing stream's own pool.
      ++pool.stats.birth_recycles;
      return pool.put_deferred(node, timeline.now());
    }
  }
  release_slow(block, timeline);  // The slow path also reports a stale or a foreign handle.
}

}  // namespace transduct::detail
