#include "memory/away_blocks.hpp"

namespace transduct::detail {
namespace {

template <class Groups, class Group, class Key>
void erase_from(Groups& groups, const Group& group, const Key& key) {
  const auto found = groups.find(group);
  found->second.erase(key);
  if (found->second.empty()) groups.erase(found);
}

std::pair<Timeline*, Timeline*> streams_of(const Tracked& block) {
  return {&block.home(), block.awaited.timeline.get()};
}

std::pair<std::size_t, std::byte*> size_key(const Tracked& block) {
  return {block.node->size, block.node->address};
}

}  // namespace

void AwayBlocks::insert(Tracked& block) {
  waiting_[streams_of(block)].emplace(block.awaited.position, &block);
  if (block.origin != Tracked::Origin::adopted) bytes_ += block.node->size;
  if (block.origin != Tracked::Origin::stream_pool) return;
  reusable_[block.borrower].emplace(size_key(block), &block);
  if (block.borrower != nullptr) block.borrower->stats.borrowed += block.node->size;
}

void AwayBlocks::erase(Tracked& block) {
  erase_from(waiting_, streams_of(block), std::pair(block.awaited.position, &block));
  if (block.origin != Tracked::Origin::adopted) bytes_ -= block.node->size;
  if (block.origin != Tracked::Origin::stream_pool) return;
  erase_from(reusable_, block.borrower, size_key(block));
  if (block.borrower != nullptr) block.borrower->stats.borrowed -= block.node->size;
}

std::vector<Tracked*> AwayBlocks::due() const {
  std::vector<Tracked*> found;
  for (const auto& [streams, blocks] : waiting_) {
    const auto [home, awaited] = streams;
    const std::uint64_t horizon = home->horizon(*awaited);
    for (const auto& [position, block] : blocks) {
      if (position > horizon && !awaited->has_finished(position)) break;
      found.push_back(block);
    }
  }
  return found;
}

Tracked* AwayBlocks::borrowed(const StreamPool& borrower, std::size_t bytes,
                              std::size_t count) const {
  const auto blocks = reusable_.find(&borrower);
  if (blocks == reusable_.end()) return nullptr;
  Tracked* best = nullptr;
  for (auto fit = blocks->second.lower_bound({bytes, nullptr});
       fit != blocks->second.end() && count > 0; ++fit, --count) {
    if (best == nullptr || fit->second->awaited.position > best->awaited.position)
      best = fit->second;
  }
  return best;
}

std::vector<Tracked*> AwayBlocks::usable(const Timeline& user, std::size_t bytes,
                                         std::size_t count) const {
  std::vector<Tracked*> found;
  for (const auto& [borrower, blocks] : reusable_) {
    std::size_t seen = 0;
    for (auto block = blocks.rbegin();
         block != blocks.rend() && block->first.first >= bytes && seen < count; ++block, ++seen) {
      if (block->second->blocker(user) == nullptr) found.push_back(block->second);
    }
  }
  return found;
}

}  // namespace transduct::detail
