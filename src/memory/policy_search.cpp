// Where a request that missed the fast path looks for memory. It makes a quick search, and then a
// thorough one. If both fail, it waits for the streams to reach their queued releases and searches
// again. Last, it trims the device pool, searches once more, and reports that it is out of memory.
#include "memory/policy.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail {
namespace {

/// A quick search looks at no more than this many blocks of any one list.
constexpr std::size_t blocks_tried = 64;
/// How many of each pool's largest blocks `defragment` tries first.
constexpr std::size_t few_blocks = 4;
/// A request waits for all queued releases, and then for those queued meanwhile, up to this many
/// times. Without a bound, other threads that go on releasing could keep it waiting for ever.
constexpr int most_wait_rounds = 3;
/// The reserved memory may exceed the peak demand by a twelfth, before free pages are moved.
constexpr std::size_t slack_divisor = 12;
/// A block is a large part of a request, or of a page, if it is at least a quarter of it.
constexpr std::size_t large_part_divisor = 4;

/// Waits until some of `stamps` have finished or stalled, and removes those. It polls all, since to
/// block on one could mean waiting long for memory that another stream is about to give.
void wait_for_any(std::vector<Stamp>& stamps) {
  const auto ended = [](const Stamp& stamp) {
    return stamp.timeline->poll(stamp.position) != Progress::running;
  };
  os::poll_until([&] { return std::erase_if(stamps, ended) > 0; });
}

}  // namespace

Block Policy::allocate_slow(std::size_t nbytes, const Stream& stream, Origin origin,
                            bool may_wait) {
  if (stream && stream.device() != device_) {
    fail(ErrorCode::invalid_argument, "allocate: stream is on ", to_string(stream.device()),
         ", but the allocator is on ", to_string(device_));
  }
  Timeline& timeline = timeline_of(stream);
  std::vector<Stamp> awaited;
  int rounds_left = may_wait ? most_wait_rounds : 0;
  for (bool waited = false;; waited = true) {
    if (waited) wait_for_any(awaited);
    const GlobalLock lock(*this);
    if (nbytes > std::min(largest_request, device_pool_->limit()))
      fail_out_of_memory(nbytes, timeline);
    StreamPool& pool = pool_of(timeline);
    // An empty block has a node but no memory. Its origin keeps it out of the pool's bins.
    if (nbytes == 0) {
      return issue(pool, {&pool, pool.make_node({}, Node::State::unissued)}, 0,
                   Origin::device_pool);
    }
    const std::size_t bytes = round_up(nbytes, block_alignment);
    Found found = search(stream, pool, bytes, origin, /*thorough=*/false);
    if (found.node == nullptr) {
      // The live blocks alone leave no room, so no search or wait can help.
      if (allocated() + bytes > device_pool_->limit()) fail_out_of_memory(nbytes, timeline);
      found = search(stream, pool, bytes, origin, /*thorough=*/true);
    }
    if (found.node == nullptr) {
      if (awaited.empty() && rounds_left > 0) {
        --rounds_left;
        awaited = queued_releases();
      }
      if (!awaited.empty()) {
        if (!waited) ++totals_.waits;
        continue;
      }
      device_pool_->trim();
      found = search(stream, pool, bytes, origin, /*thorough=*/true);
    }
    if (found.node == nullptr) fail_out_of_memory(nbytes, timeline);
    return issue(pool, found, nbytes, origin);
  }
}

/// Looks in order at the stream's own pool, the pending blocks that it may borrow, the device
/// pool's free memory, the other streams' pools, and new pages. Unless the search is `thorough`,
/// defragmenting skips small free blocks: they seldom free a page, and there can be very many.
Policy::Found Policy::search(const Stream& stream, StreamPool& pool, std::size_t bytes,
                             Origin origin, bool thorough) {
  const bool pooled = origin == Origin::stream_pool;
  reclaim();
  if (pooled) {
    if (Node* own = pool.take(bytes)) return {&pool, own};
    // A borrowed block still belongs to its owner's pool, and goes back there after this use.
    if (TrackedBlock* borrowed = pending_.borrowed(pool, bytes, blocks_tried))
      return take_pending(*borrowed, bytes);
  }
  if (Node* idle = take_from_device(pool, origin, {bytes})) return {&pool, idle};
  const bool must_defragment = !growth_is_within_slack(bytes) || thorough;
  // The pool's own free pages may move to the new block, but only while the stream is busy. A move
  // is queued on the stream, and the host may touch the new block of an idle stream at once.
  const bool may_move = must_defragment && device_pool_->moves_pages() &&
                        !pool.timeline()->has_finished(pool.timeline()->now());
  // If the pool's own pages can cover much of the request, do not take a whole block from another.
  if (pooled &&
      !(may_move && pool.bins().best_fit(round_up(bytes / large_part_divisor, block_alignment)))) {
    if (Node* other = take_from_others(pool, bytes)) return {&pool, other};
  }

  // No single free block is large enough. Merge free blocks, unless growing stays within the slack.
  if (must_defragment) {
    defragment(pool, bytes, thorough);
    if (pooled) {
      if (Node* merged = pool.take(bytes)) return {&pool, merged};
    }
  }
  DevicePool::MovablePages movable{stream};
  const DevicePool::Request request{
      .bytes = bytes, .may_grow = true, .movable = may_move ? &movable : nullptr};
  unlock_pools(&pool);  // Mapping is slow, and other streams need not wait for it.
  return {&pool, take_from_device(pool, origin, request)};
}

/// Whether reserving `bytes` more would stay within the slack above the peak demand, which this
/// also updates. With no slack, a steady workload would go on moving pages for ever.
bool Policy::growth_is_within_slack(std::size_t bytes) {
  peak_demand_ = std::max(peak_demand_, allocated() + pending_.bytes() + bytes);
  return device_pool_->moves_pages() &&
         device_pool_->reserved() + round_up(bytes, device_pool_->granule()) <=
             peak_demand_ + peak_demand_ / slack_divisor;
}

/// Takes the first `bytes` of a pending block. The rest of the block stays pending.
Policy::Found Policy::take_pending(TrackedBlock& block, std::size_t bytes) {
  const Found found{&lock_pool(*block.owner), block.node};
  pending_.erase(block);
  auto entry = tracked_.extract(found.node);
  if (found.node->size > bytes) {
    Node* const rest = found.owner->split(found.node, bytes);
    entry.key() = rest;
    entry.mapped().node = rest;
    const auto inserted = tracked_.insert(std::move(entry));
    pending_.insert(inserted.position->second);
  }
  return found;
}

/// Serves a request from the device pool, or returns null. The caller has found no free block of
/// `pool` that is large enough. With `Origin::stream_pool` the memory first joins `pool`, which
/// keeps what the request leaves over.
Node* Policy::take_from_device(StreamPool& pool, Origin origin, DevicePool::Request request) {
  if (origin == Origin::device_pool) {
    const Range range = device_pool_->take(request);
    return range ? pool.make_node(range, Node::State::unissued) : nullptr;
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
  if (request.movable != nullptr) {
    donors = pool.list_pages(page_size, bytes / page_size + 1, growing, request.movable->pages);
  }
  DevicePool::Request rest = request;
  if (growing != nullptr) {
    rest.bytes -= growing->size;
    rest.after = growing->range().end();
  }
  // An UpstreamPool drops our locks while it asks the user for memory, and other threads may then
  // change `pool`. That is safe here: it never asks for a request with `after`, it gets no movable
  // pages, and so neither `growing` nor `donors` is read after the locks were dropped.
  Range range = device_pool_->take(rest);
  if (!range && growing != nullptr) range = device_pool_->take(request);
  if (!range) return nullptr;
  const std::size_t moved = request.movable != nullptr ? request.movable->taken : 0;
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
    StreamPool& other = lock_pool(*entry.second);
    if (&other == &pool || other.bins().best_fit(bytes) == nullptr) continue;
    Timeline& other_stream = *other.timeline();
    const std::uint64_t horizon = user.horizon(other_stream);
    std::size_t tried = 0;
    other.bins().ascend(bytes, [&](Node* node) {
      if (best.node != nullptr && node->size >= best.node->size) return false;
      // One poll updates `other_stream.finished()` for all of that stream's blocks.
      if (tried == 0 && node->position > horizon) other_stream.poll(node->position);
      if (node->position > std::max(horizon, other_stream.finished())) {
        ++tried;
        return tried < blocks_tried;
      }
      best = {&other, node};
      return false;
    });
  }
  if (best.node == nullptr) return nullptr;
  const bool complete = best.node->position <= best.owner->timeline()->finished();
  // Take a little extra, so that the next small requests find memory on the fast path.
  const std::size_t wanted = std::max(bytes, device_pool_->padding_unit());
  Node* const part = best.owner->take_front(best.node, std::min(wanted, best.node->size));
  pool.add(best.owner->remove(part), complete ? 0 : user.now(), *device_pool_);
  return pool.take(bytes);
}

/// Collects free blocks from all streams until they hold `bytes`, so that neighbours merge and
/// whole pages can move. Blocks whose uses are complete go to the device pool. Blocks whose uses
/// are only ordered before this stream go to `pool`. It takes no more of those than it needs,
/// because other streams then have to wait for this stream before they can reuse them.
void Policy::defragment(StreamPool& pool, std::size_t bytes, bool thorough) {
  Timeline& user = *pool.timeline();
  const std::size_t granule = device_pool_->granule();
  const std::size_t smallest = thorough ? 0 : std::min(bytes, granule / large_part_divisor);
  // A few large blocks are often enough, and each one taken sends its stream to the slow path.
  for (const std::size_t count : {few_blocks, blocks_tried, SIZE_MAX}) {
    for (const auto& [id, other] : pools_) return_free_blocks(*other, smallest, count);
    if (!thorough && device_pool_->idle() >= bytes) return;
  }

  // Too few pages are idle. Count the pool's own pages, then take pending blocks, and then other
  // pools' blocks. A thorough search takes all, so it lacks more than can ever be found.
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
  for (TrackedBlock* block : pending_.usable(user, smallest, thorough ? SIZE_MAX : blocks_tried)) {
    if (lacking == 0) return;
    const std::uint64_t position = block->position_on(user);
    const Found found = take_pending(*block, claim(block->node));
    pool.add(found.owner->remove(found.node), position, *device_pool_);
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

/// Makes the found node a live block of the stream of `pool`, counts it, and returns its handle.
Block Policy::issue(StreamPool& pool, Found found, std::size_t nbytes, Origin origin) {
  const auto [owner, node] = found;
  owner->issue(node, pool.timeline()->now());
  if (owner != &pool || origin != Origin::stream_pool) track(*owner, node, pool).origin = origin;
  raise_quota(pool, node->size);
  pool.count_allocation(node->size);
  if (node->size > 0) recorder_.note(AllocatorAction::allocate, node->range(), pool.stats.stream);
  return make_handle(id_, *owner, node, nbytes);
}

/// The positions of the releases that their streams have not reached yet. It leaves out the stalled
/// ones, such as a release queued behind the function that is now calling the allocator.
std::vector<Stamp> Policy::queued_releases() {
  std::set<std::pair<Timeline*, std::uint64_t>> distinct;
  for (const auto& entry : pools_) {
    lock_pool(*entry.second).bins().ascend(0, [&](const Node* node) {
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

void Policy::fail_out_of_memory(std::size_t nbytes, const Timeline& timeline) {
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
