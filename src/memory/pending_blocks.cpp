#include "memory/pending_blocks.hpp"

namespace transduct::detail {
namespace {

template <class Groups, class Group, class Key>
void erase_from(Groups& groups, const Group& group, const Key& key) {
  const auto found = groups.find(group);
  found->second.erase(key);
  if (found->second.empty()) groups.erase(found);
}

std::pair<Timeline*, Timeline*> streams_of(const TrackedBlock& block) {
  return {&block.owner_stream(), block.awaited.timeline.get()};
}

std::pair<std::size_t, std::byte*> size_key(const TrackedBlock& block) {
  return {block.node->size, block.node->address};
}

}  // namespace

void PendingBlocks::insert(TrackedBlock& block) {
  waiting_[streams_of(block)].emplace(block.awaited.position, &block);
  if (block.origin != TrackedBlock::Origin::adopted) bytes_ += block.node->size;
  if (block.origin != TrackedBlock::Origin::stream_pool) return;
  reusable_[block.borrower].emplace(size_key(block), &block);
  if (block.borrower != nullptr) block.borrower->stats.borrowed += block.node->size;
}

void PendingBlocks::erase(TrackedBlock& block) {
  erase_from(waiting_, streams_of(block), std::pair(block.awaited.position, &block));
  if (block.origin != TrackedBlock::Origin::adopted) bytes_ -= block.node->size;
  if (block.origin != TrackedBlock::Origin::stream_pool) return;
  erase_from(reusable_, block.borrower, size_key(block));
  if (block.borrower != nullptr) block.borrower->stats.borrowed -= block.node->size;
}

std::vector<TrackedBlock*> PendingBlocks::returnable() const {
  std::vector<TrackedBlock*> found;
  for (const auto& [streams, blocks] : waiting_) {
    const auto [owner, awaited] = streams;
    const std::uint64_t horizon = owner->horizon(*awaited);
    for (const auto& [position, block] : blocks) {
      if (position > horizon && !awaited->has_finished(position)) break;
      found.push_back(block);
    }
  }
  return found;
}

TrackedBlock* PendingBlocks::borrowed(const StreamPool& borrower, std::size_t bytes,
                                      std::size_t count) const {
  const auto blocks = reusable_.find(&borrower);
  if (blocks == reusable_.end()) return nullptr;
  TrackedBlock* best = nullptr;
  for (auto fit = blocks->second.lower_bound({bytes, nullptr});
       fit != blocks->second.end() && count > 0; ++fit, --count) {
    if (best == nullptr || fit->second->awaited.position > best->awaited.position)
      best = fit->second;
  }
  return best;
}

std::vector<TrackedBlock*> PendingBlocks::usable(const Timeline& user, std::size_t bytes,
                                                 std::size_t count) const {
  std::vector<TrackedBlock*> found;
  for (const auto& [borrower, blocks] : reusable_) {
    std::size_t seen = 0;
    for (auto block = blocks.rbegin();
         block != blocks.rend() && block->first.first >= bytes && seen < count; ++block, ++seen) {
      if (block->second->unordered_release(user) == nullptr) found.push_back(block->second);
    }
  }
  return found;
}

}  // namespace transduct::detail
