// Each stream's references to a block, and where the block goes when the last one is released:
//   - back to its owner's pool, if every stream's release is ordered before the owner's stream;
//   - otherwise to the pending blocks, until that becomes true.
// The statistics count a release as a birth, a borrow or a local recycle: see AllocatorStats.
#include "memory/policy.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail {

/// Throws for a CUDA stream whose progress can't be followed, such as one in graph capture.
void Policy::require_supported(const char* call, const Stream& stream) {
  const StreamState* const state = StreamState::of(stream);
  if (const char* reason = state != nullptr ? state->queue().untracked() : nullptr) {
    fail(ErrorCode::unsupported, call, ": the allocator can't follow a stream that ", reason);
  }
}

/// Throws for a foreign or stale handle. Leaves the pool that made the block's node locked.
void Policy::require_live(const char* call, const Block& block) {
  require(block.opaque[allocator_field] == id_, call, ": block ", block.ptr,
          " is foreign to this allocator");
  lock_pool(owner_of(block));
  const Node* const node = node_of(block);
  require(node->live() && node->version == block.opaque[version_field], call, ": block ", block.ptr,
          " of ", block.nbytes, " bytes is released already (a double release, or a stale handle)");
}

/// Throws unless the block is live and the stream of `timeline` holds a reference to it.
void Policy::require_reference(const char* call, const Block& block, const Timeline& timeline) {
  require_live(call, block);
  bool holds = owner_of(block).timeline() == &timeline;
  bool held = false;
  if (node_of(block)->state == Node::State::tracked) {
    const TrackedBlock::Use* const use = tracked_.at(node_of(block)).use_of(timeline);
    held = use != nullptr;
    holds = held && use->references > 0;
  }
  if (holds) return;
  fail(ErrorCode::invalid_argument, call, ": ",
       timeline.id() == 0 ? "the null stream" : "stream " + std::to_string(timeline.id()),
       " holds no reference to block ", block.ptr, held ? ", which it has released already" : "");
}

/// The TrackedBlock of a live node. If the node has none yet, it gets one that holds the single
/// reference of the stream of `allocating_pool`.
TrackedBlock& Policy::track(StreamPool& owner, Node* node, StreamPool& allocating_pool) {
  if (node->state == Node::State::tracked) return tracked_.at(node);
  TrackedBlock block{.node = node,
                     .owner = &owner,
                     .birth = {allocating_pool.timeline()->shared_from_this(), node->position},
                     .charged_pool = &allocating_pool};
  block.add_references(*allocating_pool.timeline(), 1);
  TrackedBlock& kept = tracked_.emplace(node, std::move(block)).first->second;
  node->state = Node::State::tracked;
  return kept;
}

TrackedBlock& Policy::track(const Block& block) {
  return track(owner_of(block), node_of(block), owner_of(block));
}

void Policy::share(const Block& block, const Stream& stream) {
  require_supported("share", stream);
  Stamp birth;
  {
    const GlobalLock lock(*this);
    require_live("share", block);
    birth = track(block).birth;
  }
  order_after(stream, birth);  // This call may block, so it runs outside the lock.
  share_unordered(block, stream);
}

void Policy::share_unordered(const Block& block, const Stream& stream) {
  Timeline& timeline = timeline_of(stream);
  const GlobalLock lock(*this);
  require_live("share", block);
  TrackedBlock& tracked = track(block);
  tracked.add_references(timeline, 1);
  record(AllocatorAction::share, tracked, timeline);
}

/// Drops one reference. A stream's last release notes its position, which its uses lie before.
void Policy::release_slow(const Block& block, Timeline& timeline) {
  const GlobalLock lock(*this);
  require_reference("release", block, timeline);
  StreamPool& releaser = pool_of(timeline);
  TrackedBlock& tracked = track(block);
  record(AllocatorAction::release, tracked, timeline);
  TrackedBlock::Use& use = *tracked.use_of(timeline);
  --use.references;
  if (use.references > 0) return;
  use.stamp.position = timeline.now();
  if (tracked.held()) {
    // Polling makes a CUDA stream record an event now, and not behind its later work.
    timeline.poll(use.stamp.position);
    ++releaser.stats.local_recycles;
    return;
  }
  record(AllocatorAction::free, tracked, timeline);
  recycle(tracked, releaser);
}

/// Frees a block whose last reference the stream of `releaser` has just released.
void Policy::recycle(TrackedBlock& block, StreamPool& releaser) {
  Timeline& timeline = *releaser.timeline();
  if (block.origin != Origin::adopted && block.node->size > 0) {
    lock_pool(*block.charged_pool).stats.allocated -= block.node->size;
  }
  block.node->state = Node::State::pending;
  const bool ordered = block.unordered_release(timeline) == nullptr;
  const bool on_owner_stream = &timeline == &block.owner_stream();
  if (ordered && on_owner_stream) {
    ++releaser.stats.birth_recycles;
  } else if (ordered && block.origin == Origin::stream_pool) {
    ++releaser.stats.borrow_recycles;
    block.borrower = &releaser;
  } else {
    ++releaser.stats.local_recycles;
  }
  const bool pooled = block.origin == Origin::stream_pool;
  const bool returned = try_return(block);
  // A *homecoming* is a return to the owner's pool by any way but a birth recycle.
  if (returned && pooled && !(ordered && on_owner_stream)) ++totals_.homecomings;
}

/// If all uses of a released block are ordered before its owner's stream, this returns the memory
/// to where it came from and destroys `block`. Otherwise it adds the block to `pending_`, which
/// must not have it yet, and returns false.
bool Policy::try_return(TrackedBlock& block) {
  if (const Stamp* const unordered_release = block.unordered_release(block.owner_stream())) {
    block.awaited = *unordered_release;
    pending_.insert(block);
    return false;
  }
  Node* const node = block.node;
  StreamPool& owner = lock_pool(*block.owner);
  if (block.origin == Origin::stream_pool) {
    owner.put(node, block.position_on(block.owner_stream()));
  } else {
    if (block.origin == Origin::adopted) {
      totals_.adopted -= node->size;
      if (block.deleter) due_deleters_.push_back(std::move(block.deleter));
    } else if (node->size > 0) {
      device_pool_->give(node->range());
    }
    owner.drop_node(node);
  }
  tracked_.erase(node);
  return true;
}

/// Returns to their pools the pending blocks that no other stream can still be using, and frees the
/// old addresses of the pages whose moves are complete.
void Policy::reclaim() {
  device_pool_->unmap_moved_pages();
  for (TrackedBlock* block : pending_.returnable()) {
    pending_.erase(*block);
    const bool pooled = block->origin == Origin::stream_pool;
    const bool returned = try_return(*block);
    if (returned && pooled) ++totals_.homecomings;
  }
}

void Policy::detach(const Block& block, const Stream& stream) {
  Timeline& timeline = timeline_of(stream);
  const GlobalLock lock(*this);
  require_reference("detach", block, timeline);
  // First the stream's references pass to the null stream. Then the memory leaves its stream's
  // pool, and counts from now on as the null stream's, taken from the device pool.
  StreamPool& host = pool_of(Timeline::null());
  TrackedBlock& tracked = track(block);
  TrackedBlock::Use& use = *tracked.use_of(timeline);
  use.stamp.position = timeline.now();
  const std::size_t references = std::exchange(use.references, 0);
  tracked.add_references(Timeline::null(), references);
  for (std::size_t i = 0; i < references; ++i) {
    record(AllocatorAction::share, tracked, Timeline::null());
    record(AllocatorAction::release, tracked, timeline);
  }
  if (tracked.origin != Origin::stream_pool) return;
  tracked.owner->unlink(tracked.node);
  tracked.origin = Origin::device_pool;
  const std::size_t bytes = tracked.node->size;
  lock_pool(*tracked.charged_pool).stats.allocated -= bytes;
  tracked.charged_pool = &host;
  raise_quota(host, bytes);
  host.count_bytes(bytes);
}

Block Policy::adopt(Range range, std::function<void()> deleter, const Stream& stream) {
  require(range.address != nullptr || range.size == 0, "adopt: ptr is null");
  require(range.size <= largest_request, "adopt: nbytes is ", range.size, ", more than 2^46");
  require_supported("adopt", stream);
  Timeline& timeline = timeline_of(stream);
  const GlobalLock lock(*this);
  reclaim();
  StreamPool& pool = pool_of(timeline);
  Node* const node = pool.make_node(range, Node::State::unissued);
  pool.issue(node, timeline.now());
  TrackedBlock& tracked = track(pool, node, pool);
  tracked.origin = Origin::adopted;
  tracked.deleter = std::move(deleter);
  totals_.adopted += range.size;
  return make_handle(id_, pool, node, range.size);
}

/// Adds an entry to the recording. Adopted memory and empty blocks are left out of it.
void Policy::record(AllocatorAction action, const TrackedBlock& block, const Timeline& timeline) {
  if (block.origin == Origin::adopted || block.node->size == 0) return;
  recorder_.note(action, block.node->range(), timeline.id());
}

}  // namespace transduct::detail
