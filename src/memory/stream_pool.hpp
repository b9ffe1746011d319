#pragma once

#include <algorithm>
#include <memory>
#include <unordered_map>
#include <vector>

#include "memory/device_pool.hpp"
#include "memory/size_bins.hpp"
#include "memory/spin_lock.hpp"
#include "runtime/timeline.hpp"

namespace transduct::detail {

/// L2: the memory of one stream, by best fit with split and merge. Its stream may reuse any free
/// block at once. Everything here is guarded by `lock`. When the stream is gone and the pool is
/// empty, it passes to a new stream.
class alignas(cache_line_pair) StreamPool {
 public:
  SpinLock lock;
  /// Whether every call must go through the shared lock, for the recorder.
  bool recording = false;
  /// Whether the holder of the shared lock holds `lock` too. Guarded by the shared lock.
  bool entered = false;
  /// `stats.allocated` may rise to this without changing the allocator's peak.
  std::size_t quota = 0;
  /// `cached` is filled in on demand.
  StreamStats stats;

  /// Null between streams. May be read without the lock.
  Timeline* timeline() const { return timeline_.load(std::memory_order_relaxed); }
  void assign(std::shared_ptr<Timeline> timeline);
  bool empty() const { return starts_.empty() && stats.allocated == 0 && stats.borrowed == 0; }
  const SizeBins& bins() const { return bins_; }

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

  /// Cuts `node` after `bytes`, and returns the rest, in the same state. It must be in no bin.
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

  /// As `put`. In a pool whose nodes don't fit the cache, the merge would wait for the neighbours
  /// to load from memory. So there it is left for a later call, and they load meanwhile.
  void put_soon(Node* node, std::uint64_t position) {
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

  /// Finishes what `put_soon` has left. Whoever holds the shared lock sees no queued node.
  void merge_queued() {
    for (Node*& node : queued_) {
      if (node != nullptr) put(node, node->position);
      node = nullptr;
    }
  }

  /// Adds free memory, whose uses lie before `position`.
  void add(Range range, std::uint64_t position, const DevicePool& source);
  /// Takes the memory of `node`, which is in no bin, out of this pool. The node stays.
  void unlink(Node* node);
  /// As `unlink`, and the node goes too.
  Range remove(Node* node);

  /// Adds to `pages` the whole pages of the free blocks but `kept`, smallest block first, until it
  /// has `count`. Returns those blocks.
  std::vector<Node*> list_pages(std::size_t page_size, std::size_t count, const Node* kept,
                                std::vector<std::byte*>& pages) const;
  /// Cuts the first `count` of the listed pages out of this pool.
  void remove_pages(std::size_t page_size, std::size_t count, const std::vector<Node*>& blocks);

  /// A node with no neighbours.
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
  using Fences = std::unordered_map<std::byte*, Node*>;
  static constexpr std::size_t page_bytes = 4096;
  using NodeBatch = std::array<Node, page_bytes / sizeof(Node)>;

  /// Up to this many batches, 1 MiB, stay in a core's own cache.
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

  Node* add_fence(Fences& fences, std::byte* address);
  void add_spares();

  std::atomic<Timeline*> timeline_{nullptr};
  Node* spare_ = nullptr;
  std::uint64_t last_version_ = 0;
  std::array<Node*, most_queued> queued_{};  // A ring, whose oldest entry is at `next_queued_`.
  std::size_t next_queued_ = 0;
  SizeBins bins_;
  std::shared_ptr<Timeline> owned_timeline_;
  // The fences before and after each run of neighbours, by the address that they stand at.
  Fences starts_;
  Fences ends_;
  std::vector<std::unique_ptr<NodeBatch>> batches_;
};

}  // namespace transduct::detail
