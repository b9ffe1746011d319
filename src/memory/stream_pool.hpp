#pragma once

#include <algorithm>
#include <memory>
#include <unordered_map>
#include <vector>

#include "memory/device_pool.hpp"
#include "memory/size_bins.hpp"
#include "runtime/os/spin_lock.hpp"
#include "runtime/timeline.hpp"

namespace transduct::detail {

/// The memory that one stream has cached, served by best fit with split and merge. The stream may
/// reuse any free block at once. `lock` guards every member but `locked_globally` and
/// `stats.borrowed`, which the global lock guards. When the stream has been destroyed and the pool
/// is empty, the pool passes to a new stream.
class alignas(cache_line_pair) StreamPool {
 public:
  SpinLock lock;
  /// Whether the allocator is recording, which turns the fast path off.
  bool recording = false;
  /// Whether the holder of the global lock holds `lock` too.
  bool locked_globally = false;
  /// `stats.allocated` may rise to this without changing the allocator's peak.
  std::size_t quota = 0;
  /// `stats.cached` stays 0 here, since `Policy::stream_stats` adds up the bins when it is asked.
  StreamStats stats;

  /// The pool's stream, or null if the pool is retired. It may be read without the lock.
  Timeline* timeline() const { return timeline_.load(std::memory_order_relaxed); }
  /// Gives the pool to a stream, or retires it if `timeline` is null. Either resets `stats`.
  void assign(std::shared_ptr<Timeline> timeline);
  bool empty() const { return starts_.empty() && stats.allocated == 0 && stats.borrowed == 0; }
  const SizeBins& bins() const { return bins_; }

  void count_bytes(std::size_t bytes) {
    stats.allocated += bytes;
    stats.peak_allocated = std::max(stats.peak_allocated, stats.allocated);
  }

  void count_allocation(std::size_t bytes) {
    count_bytes(bytes);
    ++stats.allocations;
  }

  /// Takes the best fit out of the bins, or returns null.
  Node* take(std::size_t bytes) {
    Node* const fit = bins_.best_fit(bytes);
    return fit != nullptr ? take_front(fit, bytes) : nullptr;
  }

  /// Takes the first `bytes` of a free node out of the bins.
  Node* take_front(Node* node, std::size_t bytes) {
    if (spare_ == nullptr) [[unlikely]] {
      add_spares();
    }
    bins_.remove(node);
    if (node->size > bytes) bins_.insert(split(node, bytes));
    return node;
  }

  /// Cuts `node` after `bytes`, and returns the rest, in the same state. `node` must be in no bin.
  Node* split(Node* node, std::size_t bytes) {
    Node* const rest = make_node({node->address + bytes, node->size - bytes}, node->state);
    rest->position = node->position;
    node->size = bytes;
    connect(rest, node->right);
    connect(node, rest);
    return rest;
  }

  /// Makes `node` live, allocated at `position`, with a version that no earlier handle has.
  void issue(Node* node, std::uint64_t position) {
    node->state = Node::State::exclusive;
    ++last_version_;
    node->version = last_version_;
    node->position = position;
  }

  /// Frees `node`, whose uses lie before `position`, and merges it with its free neighbours.
  void put(Node* node, std::uint64_t position) {
    node->state = Node::State::free;
    node->position = position;
    if (Node* const left = node->left; left->state == Node::State::free) {
      node->address = left->address;
      connect(left->left, node);
      absorb(node, left);
    }
    if (Node* const right = node->right; right->state == Node::State::free) {
      connect(node, right->right);
      absorb(node, right);
    }
    bins_.insert(node);
  }

  /// Frees `node` as `put` does, but hides cache misses. In a pool with more nodes than fit the
  /// processor's cache, merging would stall on loading the neighbours. So there the neighbours are
  /// prefetched, and the node waits in a short queue for a later call to merge it.
  void put_deferred(Node* node, std::uint64_t position) {
    if (batches_.size() < cached_batches) [[likely]] {
      return put(node, position);
    }
    node->state = Node::State::queued;
    node->position = position;
    __builtin_prefetch(node->left, 1);
    __builtin_prefetch(node->right, 1);
    Node* const oldest = std::exchange(queued_[next_queued_], node);
    next_queued_ = (next_queued_ + 1) % queued_.size();
    if (oldest != nullptr) put(oldest, oldest->position);
  }

  /// Merges the nodes that `put_deferred` has queued. The slow path does this as it locks a pool.
  void merge_queued() {
    for (Node*& node : queued_) {
      if (node != nullptr) put(node, node->position);
      node = nullptr;
    }
  }

  /// Adds free memory, whose uses lie before `position`, which is 0 if they are complete. It merges
  /// with adjacent memory of the pool, except across the segments of `source`.
  void add(Range range, std::uint64_t position, const DevicePool& source);
  /// Takes the memory of `node`, which is in no bin, out of this pool. The node itself survives.
  void unlink(Node* node);
  /// Unlinks `node`, drops it, and returns its memory.
  Range remove(Node* node);

  /// Adds to `pages` the whole pages of the free blocks other than `kept`, smallest block first,
  /// until `pages` has at least `count` entries. Returns the blocks that those pages are in.
  std::vector<Node*> list_pages(std::size_t page_size, std::size_t count, const Node* kept,
                                std::vector<std::byte*>& pages) const;
  /// Cuts out of this pool the first `count` pages of the `blocks` that `list_pages` returned.
  void remove_pages(std::size_t page_size, std::size_t count, const std::vector<Node*>& blocks);

  /// Takes a spare node for `range`. The caller links it to its neighbours, if it has any.
  Node* make_node(Range range, Node::State state) {
    if (spare_ == nullptr) [[unlikely]] {
      add_spares();
    }
    Node* const node = spare_;
    spare_ = node->next;
    node->address = range.address;
    node->size = range.size;
    node->state = state;
    return node;
  }

  void drop_node(Node* node) {
    node->state = Node::State::spare;
    node->next = spare_;
    spare_ = node;
  }

  template <class Visit>
  void each_node(const Visit& visit) {
    for (auto& batch : batches_) std::ranges::for_each(*batch, visit);
  }

 private:
  using Sentinels = std::unordered_map<std::byte*, Node*>;
  static constexpr std::size_t page_bytes = 4096;
  using NodeBatch = std::array<Node, page_bytes / sizeof(Node)>;

  /// Up to this many batches of nodes, 1 MiB in all, stay in a core's own cache.
  static constexpr std::size_t cached_batches = 256;
  static constexpr std::size_t most_queued = 4;

  static void connect(Node* left, Node* right) {
    left->right = right;
    right->left = left;
  }

  void absorb(Node* node, Node* neighbour) {
    bins_.remove(neighbour);
    node->size += neighbour->size;
    node->position = std::max(node->position, neighbour->position);
    drop_node(neighbour);
  }

  Node* add_sentinel(Sentinels& sentinels, std::byte* address);
  void add_spares();

  std::atomic<Timeline*> timeline_{nullptr};
  Node* spare_ = nullptr;
  std::uint64_t last_version_ = 0;
  std::array<Node*, most_queued> queued_{};  // A ring, whose oldest entry is at `next_queued_`.
  std::size_t next_queued_ = 0;
  SizeBins bins_;
  std::shared_ptr<Timeline> owned_timeline_;
  // The sentinels before and after each run of neighbours, by the address that they stand at.
  Sentinels starts_;
  Sentinels ends_;
  std::vector<std::unique_ptr<NodeBatch>> batches_;
};

}  // namespace transduct::detail
