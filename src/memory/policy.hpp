// The allocator's policy, the same for every back end. A hit in a stream's own pool and a release
// of an unshared block are here, and take that pool's lock alone. All else takes the shared lock:
//   policy_search.cpp      where a request looks for memory, and what it does at the limit
//   policy_references.cpp  references, and the three kinds of recycling
//   policy_pools.cpp       the locks, and pools as streams come and go
//   policy_reports.cpp     statistics, records and leaks
#pragma once

#include <map>
#include <mutex>

#include "memory/away_blocks.hpp"
#include "memory/snapshot.hpp"
#include "runtime/stream_state.hpp"

namespace transduct::detail {

class Policy {
 public:
  Policy(Device device, std::unique_ptr<DevicePool> device_pool,
         std::function<void(void*, std::size_t)> on_leak);
  ~Policy();

  static Policy& of(Allocator& allocator) { return *allocator.policy_; }
  /// An allocator over a back end of the caller's choice.
  static std::unique_ptr<Allocator> make_allocator(std::unique_ptr<Policy> policy);

  Device device() const { return device_; }

  /// Unless it `may_wait`, it fails at the limit where it would wait for pending releases.
  Block allocate(std::size_t nbytes, const Stream& stream, bool may_wait = true) {
    if (device_.is_cuda()) require_tracked("allocate", stream);
    Timeline& timeline = timeline_of(stream);
    StreamPool* const pool = cached_pool(timeline);
    if (pool != nullptr && nbytes - 1 < largest_request) [[likely]] {
      const std::size_t bytes = round_up(nbytes, block_alignment);
      const std::lock_guard lock(pool->lock);
      if (pool->timeline() == &timeline && !pool->recording &&
          pool->stats.allocated + bytes <= pool->quota) [[likely]] {
        if (Node* const node = pool->take(bytes)) [[likely]] {
          pool->issue(node, timeline.now());
          count_allocation(*pool, bytes);
          return handle_of(*pool, node, nbytes);
        }
      }
    }
    return allocate_shared(nbytes, stream, Tracked::Origin::stream_pool, may_wait);
  }

  void release(const Block& block, const Stream& stream) {
    Timeline& timeline = timeline_of(stream);
    if (block.opaque[allocator_field] == id_) [[likely]] {
      StreamPool& pool = keeper_of(block);
      Node* const node = node_of(block);
      __builtin_prefetch(node, 1);  // Taking the lock holds back the loads that follow it.
      const std::lock_guard lock(pool.lock);
      if (node->state == Node::State::exclusive && node->version == block.opaque[version_field] &&
          pool.timeline() == &timeline && !pool.recording) [[likely]] {
        pool.stats.allocated -= node->size;
        ++pool.stats.birth_recycles;
        return pool.put_soon(node, timeline.now());
      }
    }
    release_shared(block, timeline);
  }

  Block allocate_shared(std::size_t nbytes, const Stream& stream, Tracked::Origin origin,
                        bool may_wait = true);
  void share(const Block& block, const Stream& stream);
  /// As `share`, for a caller who orders the stream's use after the allocation in its own way, and
  /// keeps the birth stream's reference until that use is queued.
  void share_unordered(const Block& block, const Stream& stream);
  void detach(const Block& block, const Stream& stream);
  Block adopt(Range range, std::function<void()> deleter, const Stream& stream);
  void trim();
  /// The wait with which the destructor starts, for a caller who can be interrupted in it. No other
  /// thread may be using the allocator.
  void wait_for_streams();

  AllocatorStats stats();
  std::vector<StreamStats> stream_stats();
  void start_recording(std::size_t max_records);
  void stop_recording();
  std::vector<AllocatorRecord> records();
  Snapshot snapshot();

  /// Holds every lock across a fork, so that the child finds none taken.
  void lock_all();
  void unlock_all();

 private:
  /// Holds the shared lock, and the locks of the pools that are entered meanwhile. Only its holder
  /// takes more than one, so their order is free. Deleters run after it has let go.
  class Section {
   public:
    explicit Section(Policy& policy) : policy_(policy) { policy.mutex_.lock(); }
    ~Section();
    Section(const Section&) = delete;
    Section& operator=(const Section&) = delete;

   private:
    Policy& policy_;
  };

  /// What `Block::opaque` holds at each index. The keeper is the pool that made the node.
  enum HandleField { allocator_field, keeper_field, node_field, version_field };
  Block handle_of(StreamPool& keeper, Node* node, std::size_t nbytes) const {
    return {node->address,
            nbytes,
            {id_, reinterpret_cast<std::uintptr_t>(&keeper), reinterpret_cast<std::uintptr_t>(node),
             node->version}};
  }
  static StreamPool& keeper_of(const Block& block) {
    return *reinterpret_cast<StreamPool*>(block.opaque[keeper_field]);
  }
  static Node* node_of(const Block& block) {
    return reinterpret_cast<Node*>(block.opaque[node_field]);
  }

  static void count_allocation(StreamPool& pool, std::size_t bytes) {
    pool.stats.allocated += bytes;
    pool.stats.peak_allocated = std::max(pool.stats.peak_allocated, pool.stats.allocated);
    ++pool.stats.allocations;
  }

  // Each stream has a few places in `cache_`. If all are taken, it goes through the shared lock.
  static constexpr std::size_t cache_ways = 4;
  static constexpr std::size_t cache_sets = 256;
  std::atomic<StreamPool*>* places_of(const Timeline& timeline) {
    return &cache_[timeline.id() * cache_ways % cache_.size()];
  }
  StreamPool* cached_pool(const Timeline& timeline) {
    const std::atomic<StreamPool*>* places = places_of(timeline);
    for (std::size_t way = 0; way < cache_ways; ++way) {
      StreamPool* const pool = places[way].load(std::memory_order_acquire);
      if (pool != nullptr && pool->timeline() == &timeline) return pool;
    }
    return nullptr;
  }

  // The rest needs a Section, unless it opens one itself.

  // policy_pools.cpp
  void run_unlocked(const std::function<void()>& call);
  StreamPool& enter(StreamPool& pool);
  void leave_pools(const StreamPool* kept = nullptr);
  StreamPool& pool_of(Timeline& timeline);
  void retire_pools();
  void raise_quota(StreamPool& pool, std::size_t bytes);
  void flush(StreamPool& pool, std::size_t smallest, std::size_t count = SIZE_MAX);

  // policy_search.cpp
  struct Found {
    StreamPool* keeper = nullptr;
    Node* node = nullptr;
  };
  Found search(const Stream& stream, StreamPool& pool, std::size_t bytes, Tracked::Origin origin,
               bool thorough);
  Found take_away(Tracked& block, std::size_t bytes);
  Node* take_from_device(StreamPool& pool, Tracked::Origin origin, DevicePool::Request request);
  bool has_slack(std::size_t bytes);
  Node* take_from_others(StreamPool& pool, std::size_t bytes);
  void gather(StreamPool& pool, std::size_t bytes, bool thorough);
  Block issue(StreamPool& pool, Found found, std::size_t nbytes, Tracked::Origin origin);
  std::vector<Stamp> pending_releases();
  [[noreturn]] void refuse(std::size_t nbytes, const Timeline& timeline);

  // policy_references.cpp
  static void require_tracked(const char* call, const Stream& stream);
  void require_live(const char* call, const Block& block);
  void require_reference(const char* call, const Block& block, const Timeline& timeline);
  Tracked& track(StreamPool& keeper, Node* node, StreamPool& payer);
  void release_shared(const Block& block, Timeline& timeline);
  void recycle(Tracked& block, StreamPool& releaser);
  bool send_home(Tracked& block);
  void settle();
  void note(AllocatorAction action, const Tracked& block, const Timeline& timeline);

  // policy_reports.cpp
  std::size_t allocated();
  void set_recording(bool recording);
  std::vector<Snapshot::Block> blocks();

  const std::uint64_t id_;
  const Device device_;
  std::array<std::atomic<StreamPool*>, cache_sets * cache_ways> cache_{};

  alignas(cache_line_pair) std::mutex mutex_;
  std::unique_ptr<DevicePool> device_pool_;
  Recorder& recorder_;
  std::function<void(void*, std::size_t)> on_leak_;
  std::vector<std::unique_ptr<StreamPool>> all_pools_;
  std::map<std::uint64_t, StreamPool*> pools_;  // Those that have a stream, by its id.
  std::vector<StreamPool*> spare_pools_;
  std::vector<StreamPool*> entered_;
  std::unordered_map<Node*, Tracked> tracked_;
  AwayBlocks away_;
  std::vector<std::function<void()>> due_deleters_;
  /// What no pool counts: the peak, the allocator's own events and the counts of retired pools.
  AllocatorStats totals_;
  /// `totals_.peak_allocated` minus the sum of the pools' quotas.
  std::size_t spare_quota_ = 0;
  /// The most allocated and pending bytes that a miss has seen since the last trim.
  std::size_t peak_demand_ = 0;
};

}  // namespace transduct::detail
