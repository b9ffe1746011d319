#include "memory/stream_pool.hpp"

namespace transduct::detail {

void StreamPool::assign(std::shared_ptr<Timeline> timeline) {
  stats = {.stream = timeline ? timeline->id() : 0};
  timeline_.store(timeline.get(), std::memory_order_relaxed);
  owned_timeline_ = std::move(timeline);
}

void StreamPool::add(Range range, std::uint64_t position, const DevicePool& source) {
  Node* const node = make_node(range, Node::State::unissued);
  if (source.joins_at(range.address) && ends_.contains(range.address)) {
    Node* const sentinel = ends_.extract(range.address).mapped();
    connect(sentinel->left, node);
    drop_node(sentinel);
  } else {
    connect(add_sentinel(starts_, range.address), node);
  }
  if (source.joins_at(range.end()) && starts_.contains(range.end())) {
    Node* const sentinel = starts_.extract(range.end()).mapped();
    connect(node, sentinel->right);
    drop_node(sentinel);
  } else {
    connect(node, add_sentinel(ends_, range.end()));
  }
  put(node, position);
}

void StreamPool::unlink(Node* node) {
  const Range range = node->range();
  if (node->left->state == Node::State::sentinel) {
    drop_node(starts_.extract(range.address).mapped());
  } else {
    connect(node->left, add_sentinel(ends_, range.address));
  }
  if (node->right->state == Node::State::sentinel) {
    drop_node(ends_.extract(range.end()).mapped());
  } else {
    connect(add_sentinel(starts_, range.end()), node->right);
  }
}

Range StreamPool::remove(Node* node) {
  unlink(node);
  const Range range = node->range();
  drop_node(node);
  return range;
}

std::vector<Node*> StreamPool::list_pages(std::size_t page_size, std::size_t count,
                                          const Node* kept, std::vector<std::byte*>& pages) const {
  std::vector<Node*> blocks;
  bins_.ascend(page_size, [&](Node* node) {
    const Range run = whole_pages(node->range(), page_size);
    if (node == kept || !run) return true;
    blocks.push_back(node);
    for (std::byte* page = run.address; page < run.end(); page += page_size) pages.push_back(page);
    return pages.size() < count;
  });
  return blocks;
}

void StreamPool::remove_pages(std::size_t page_size, std::size_t count,
                              const std::vector<Node*>& blocks) {
  for (auto block = blocks.begin(); count > 0; ++block) {
    const Range run = whole_pages((*block)->range(), page_size);
    const std::size_t taken = std::min(count, run.size / page_size);
    const std::size_t head = run.address - (*block)->address;
    // The `head` bytes before the first whole page stay in the pool, as do those after the last.
    Node* const front = take_front(*block, head + taken * page_size);
    if (head > 0) {
      remove(split(front, head));
      bins_.insert(front);
    } else {
      remove(front);
    }
    count -= taken;
  }
}

Node* StreamPool::add_sentinel(Sentinels& sentinels, std::byte* address) {
  Node* const sentinel = make_node({}, Node::State::sentinel);
  sentinels[address] = sentinel;
  return sentinel;
}

void StreamPool::add_spares() {
  batches_.push_back(std::make_unique<NodeBatch>());
  for (Node& node : *batches_.back()) drop_node(&node);
}

}  // namespace transduct::detail
