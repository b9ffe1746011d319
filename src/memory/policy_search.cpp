// Where a request looks for memory. It searches quickly, then thoroughly; at the allocator's limit
// it awaits pending releases if it may, trims, searches once more, and reports out of memory.
#include "memory/policy.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail {
namespace {

using Origin = Tracked::Origin;

/// How many blocks of one list a request looks at, until it is at the limit.
constexpr std::size_t blocks_tried = 64;
/// How many of each pool's largest blocks `gather` tries first.
constexpr std::size_t few_blocks = 4;
/// Other threads may go on releasing for ever, so a request awaits only this many lists of
/// releases.
constexpr int most_release_lists = 3;
/// The reserve may exceed the peak demand by one part in this many before pages are moved instead.
/// About 8 % leaves room under the target of 15 % in docs/benchmarks/allocator.md.
constexpr std::size_t slack_divisor = 12;
/// A block counts as a large part of a request, or of a page, from one part in this many.
constexpr std::size_t large_part_divisor = 4;

/// Waits until some of `stamps` have finished or stalled, and removes those. To block on one of
/// them could mean waiting long for memory that another stream is about to give.
void wait_for_any(std::vector<Stamp>& stamps) {
  const auto ended = [](const Stamp& stamp) {
    return stamp.timeline->poll(stamp.position) != Progress::running;
  };
  os::poll_until([&] { return std::erase_if(stamps, ended) > 0; });
}

}  // namespace

Block Policy::allocate_shared(std::size_t nbytes, const Stream& stream, Origin origin,
                              bool may_wait) {
  if (stream && stream.device() != device_) {
    fail(ErrorCode::invalid_argument, "allocate: stream is on ", to_string(stream.device()),
         ", but the allocator is on ", to_string(device_));
  }
  Timeline& timeline = timeline_of(stream);
  std::vector<Stamp> awaited;
  int lists_left = may_wait ? most_release_lists : 0;
  for (bool waited = false;; waited = true) {
    if (waited) wait_for_any(awaited);
    const Section section(*this);
    if (nbytes > std::min(largest_request, device_pool_->limit())) refuse(nbytes, timeline);
    StreamPool& pool = pool_of(timeline);
    if (nbytes == 0) {
      return issue(pool, {&pool, pool.make_node({}, Node::State::away)}, 0, Origin::device_pool);
    }
    const std::size_t bytes = round_up(nbytes, block_alignment);
    Found found = search(stream, pool, bytes, origin, /*thorough=*/false);
    if (found.node == nullptr) {
      if (allocated() + bytes > device_pool_->limit()) refuse(nbytes, timeline);
      found = search(stream, pool, bytes, origin, /*thorough=*/true);
    }
    if (found.node == nullptr) {
      if (awaited.empty() && lists_left > 0) {
        --lists_left;
        awaited = pending_releases();
      }
      if (!awaited.empty()) {
        if (!waited) ++totals_.waits;
        continue;
      }
      device_pool_->trim();
      found = search(stream, pool, bytes, origin, /*thorough=*/true);
    }
    if (found.node == nullptr) refuse(nbytes, timeline);
    return issue(pool, found, nbytes, origin);
  }
}

/// Looks in order at the stream's own pool, its borrowed blocks, the device pool's free memory,
/// the memory of other streams that it may use, and new pages. Unless it is `thorough`, it leaves
/// small pieces where they are: they seldom free a page, and there can be very many.
Policy::Found Policy::search(const Stream& stream, StreamPool& pool, std::size_t bytes,
                             Origin origin, bool thorough) {
  const bool pooled = origin == Origin::stream_pool;
  settle();
  if (pooled) {
    if (Node* own = pool.take(bytes)) return {&pool, own};
    // It stays in its home pool, which it returns to after this use too.
    if (Tracked* lent = away_.borrowed(pool, bytes, blocks_tried)) return take_away(*lent, bytes);
  }
  if (Node* idle = take_from_device(pool, origin, {bytes})) return {&pool, idle};
  const bool tight = !has_slack(bytes) || thorough;
  // The pool's free pages are offered for moving only while its stream is busy. A move is queued on
  // the stream, but if that is idle, the host may use the new block at once.
  const bool offers = tight && device_pool_->moves_pages() &&
                      !pool.timeline()->has_finished(pool.timeline()->now());
  // If its own pages can serve much of the request, it takes only the rest from other streams.
  if (pooled &&
      !(offers && pool.bins().best_fit(round_up(bytes / large_part_divisor, block_alignment)))) {
    if (Node* other = take_from_others(pool, bytes)) return {&pool, other};
  }

  // No one piece serves. The pieces are put together, unless a few new pages will do.
  if (tight) {
    gather(pool, bytes, thorough);
    if (pooled) {
      if (Node* merged = pool.take(bytes)) return {&pool, merged};
    }
  }
  DevicePool::Offer offer{stream};
  const DevicePool::Request request{
      .bytes = bytes, .may_grow = true, .offer = offers ? &offer : nullptr};
  leave_pools(&pool);  // Mapping is slow, and other streams need not wait for it.
  return {&pool, take_from_device(pool, origin, request)};
}

/// Whether `bytes` more would keep the reserve within the slack above the most that was ever
/// needed. With no slack, a steady workload would go on moving pages for ever.
bool Policy::has_slack(std::size_t bytes) {
  peak_demand_ = std::max(peak_demand_, allocated() + away_.bytes() + bytes);
  return device_pool_->moves_pages() &&
         device_pool_->reserved() + round_up(bytes, device_pool_->granule()) <=
             peak_demand_ + peak_demand_ / slack_divisor;
}

/// Takes the first `bytes` of a block that is away. The rest stays away.
Policy::Found Policy::take_away(Tracked& block, std::size_t bytes) {
  const Found found{&enter(*block.keeper), block.node};
  away_.erase(block);
  auto entry = tracked_.extract(found.node);
  if (found.node->size > bytes) {
    Node* const rest = found.keeper->split(found.node, bytes);
    entry.key() = rest;
    entry.mapped().node = rest;
    const auto inserted = tracked_.insert(std::move(entry));
    away_.insert(inserted.position->second);
  }
  return found;
}

/// Serves a request from the device pool, or returns null. The caller has found no free block of
/// `pool` that is large enough.
Node* Policy::take_from_device(StreamPool& pool, Origin origin, DevicePool::Request request) {
  if (origin == Origin::device_pool) {
    const Range range = device_pool_->take(request);
    return range ? pool.make_node(range, Node::State::away) : nullptr;
  }
  const std::size_t bytes = request.bytes, page_size = device_pool_->granule();
  request.padded = true;
  // A free block that is too small may grow in place, even while queued work still uses it.
  const Node* growing = nullptr;
  std::size_t tried = 0;
  pool.bins().descend([&](const Node* node) {
    if (device_pool_->free_after(node->range().end()) + node->size >= bytes) growing = node;
    ++tried;
    return growing == nullptr && tried < blocks_tried;
  });
  std::vector<Node*> donors;
  if (request.offer != nullptr) {
    donors = pool.list_pages(page_size, bytes / page_size + 1, growing, request.offer->pages);
  }
  DevicePool::Request rest = request;
  if (growing != nullptr) {
    rest.bytes -= growing->size;
    rest.after = growing->range().end();
  }
  // A request that is not for a given address may let go of the locks, unless it has an offer.
  Range range = device_pool_->take(rest);
  if (!range && growing != nullptr) range = device_pool_->take(request);
  if (!range) return nullptr;
  const std::size_t moved = request.offer != nullptr ? request.offer->taken : 0;
  pool.remove_pages(page_size, moved, donors);
  pool.add(range, moved > 0 ? pool.timeline()->now() : 0, *device_pool_);
  return pool.take(bytes);
}

/// Takes the best fit among the other pools' free blocks whose uses are complete, or ordered before
/// the stream of `pool`.
Node* Policy::take_from_others(StreamPool& pool, std::size_t bytes) {
  Timeline& user = *pool.timeline();
  Found best;
  for (const auto& entry : pools_) {
    StreamPool& other = enter(*entry.second);
    if (&other == &pool || other.bins().best_fit(bytes) == nullptr) continue;
    Timeline& owner = *other.timeline();
    const std::uint64_t horizon = user.horizon(owner);
    std::size_t tried = 0;
    other.bins().ascend(bytes, [&](Node* node) {
      if (best.node != nullptr && node->size >= best.node->size) return false;
      // One poll updates `owner.finished()` for all of that stream's blocks.
      if (tried == 0 && node->position > horizon) owner.poll(node->position);
      if (node->position > std::max(horizon, owner.finished())) {
        ++tried;
        return tried < blocks_tried;
      }
      best = {&other, node};
      return false;
    });
  }
  if (best.node == nullptr) return nullptr;
  const bool complete = best.node->position <= best.keeper->timeline()->finished();
  // A little extra, so that the next small requests hit.
  const std::size_t wanted = std::max(bytes, device_pool_->padding_unit());
  Node* const part = best.keeper->take_front(best.node, std::min(wanted, best.node->size));
  pool.add(best.keeper->remove(part), complete ? 0 : user.now(), *device_pool_);
  return pool.take(bytes);
}

/// Brings free blocks together, so that they merge or give their pages, until those hold `bytes`.
/// Blocks whose uses are complete go to the device pool. Those whose uses are ordered before
/// this stream go to `pool`, and no more than needed: there other streams must wait longer for
/// them.
void Policy::gather(StreamPool& pool, std::size_t bytes, bool thorough) {
  Timeline& user = *pool.timeline();
  const std::size_t granule = device_pool_->granule();
  const std::size_t smallest = thorough ? 0 : std::min(bytes, granule / large_part_divisor);
  // A few large blocks often do, and each block that leaves a pool costs that pool a miss.
  for (const std::size_t count : {few_blocks, blocks_tried, SIZE_MAX}) {
    for (const auto& [id, other] : pools_) flush(*other, smallest, count);
    if (!thorough && device_pool_->idle() >= bytes) return;
  }

  std::size_t lacking = thorough ? 2 * largest_request : bytes - device_pool_->idle();
  // Counts a block's whole pages against `lacking`, and returns how many of its bytes to take.
  const auto claim = [&](const Node* node) {
    const Range pages = whole_pages(node->range(), granule);
    const std::size_t needed = round_up(lacking, granule);
    lacking -= std::min(lacking, pages.size);
    return needed < pages.size ? pages.address + needed - node->address : node->size;
  };
  pool.bins().ascend(granule, [&](const Node* node) {
    claim(node);
    return lacking > 0;
  });
  for (Tracked* block : away_.usable(user, smallest, thorough ? SIZE_MAX : blocks_tried)) {
    if (lacking == 0) return;
    const std::uint64_t position = block->position_on(user);
    const Found found = take_away(*block, claim(block->node));
    pool.add(found.keeper->remove(found.node), position, *device_pool_);
  }
  for (const auto& [id, other] : pools_) {
    if (other == &pool || lacking == 0) continue;
    const std::uint64_t horizon = user.horizon(*other->timeline());
    std::vector<std::pair<Node*, std::size_t>> ordered;
    other->bins().ascend(smallest, [&](Node* node) {
      if (node->position <= horizon) ordered.emplace_back(node, claim(node));
      return lacking > 0;
    });
    for (const auto& [node, size] : ordered) {
      pool.add(other->remove(other->take_front(node, size)), user.now(), *device_pool_);
    }
  }
}

Block Policy::issue(StreamPool& pool, Found found, std::size_t nbytes, Origin origin) {
  const auto [keeper, node] = found;
  keeper->issue(node, pool.timeline()->now());
  if (keeper != &pool || origin != Origin::stream_pool) track(*keeper, node, pool).origin = origin;
  raise_quota(pool, node->size);
  count_allocation(pool, node->size);
  if (node->size > 0) recorder_.note(AllocatorAction::allocate, node->range(), pool.stats.stream);
  return handle_of(*keeper, node, nbytes);
}

/// The releases whose streams have not reached them yet, but for those that would never finish.
std::vector<Stamp> Policy::pending_releases() {
  std::set<std::pair<Timeline*, std::uint64_t>> distinct;
  for (const auto& entry : pools_) {
    enter(*entry.second).bins().ascend(0, [&](const Node* node) {
      distinct.emplace(entry.second->timeline(), node->position);
      return true;
    });
  }
  for (const auto& [node, block] : tracked_) {
    if (block.held() || block.origin == Origin::adopted) continue;
    for (const auto& use : block.uses)
      distinct.emplace(use.stamp.timeline.get(), use.stamp.position);
  }
  std::vector<Stamp> stamps;
  for (const auto& [timeline, position] : distinct) {
    if (timeline->poll(position) == Progress::running) {
      stamps.push_back({timeline->shared_from_this(), position});
    }
  }
  return stamps;
}

void Policy::refuse(std::size_t nbytes, const Timeline& timeline) {
  ++totals_.failures;
  recorder_.note(AllocatorAction::out_of_memory, {nullptr, nbytes}, timeline.id());
  const std::size_t limit = device_pool_->limit();
  fail(ErrorCode::out_of_memory, "out of memory on ", to_string(device_), ": ", nbytes,
       " bytes requested, with ", allocated(), " allocated and ", device_pool_->reserved(),
       " reserved",
       limit == AllocatorOptions().limit ? "" : " under a limit of " + std::to_string(limit),
       nbytes > largest_request ? "; no block is larger than 2^46 bytes" : "",
       address_space_is_limited() ? "; the process's address space is limited (ulimit -v)" : "");
}

}  // namespace transduct::detail
