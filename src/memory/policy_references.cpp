// References, and the three kinds of recycling.
#include "memory/policy.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail {

using Origin = Tracked::Origin;

void Policy::require_tracked(const char* call, const Stream& stream) {
  const StreamState* const state = StreamState::of(stream);
  if (const char* reason = state != nullptr ? state->queue().untracked() : nullptr) {
    fail(ErrorCode::unsupported, call, ": the allocator can't follow a stream that ", reason);
  }
}

/// Throws for a foreign or stale handle. Leaves the pool that made the block's node locked.
void Policy::require_live(const char* call, const Block& block) {
  require(block.opaque[0] == id_, call, ": block ", block.ptr, " is foreign to this allocator");
  enter(keeper_of(block));
  const Node* const node = node_of(block);
  require(node->live() && node->version == block.opaque[3], call, ": block ", block.ptr, " of ",
          block.nbytes, " bytes is released already (a double release, or a stale handle)");
}

void Policy::require_reference(const char* call, const Block& block, const Timeline& timeline) {
  require_live(call, block);
  bool holds = keeper_of(block).timeline() == &timeline;
  bool held = false;
  if (node_of(block)->state == Node::State::tracked) {
    const Tracked::Use* const use = tracked_.at(node_of(block)).use_of(timeline);
    held = use != nullptr;
    holds = held && use->references > 0;
  }
  if (holds) return;
  fail(ErrorCode::invalid_argument, call, ": ",
       timeline.id() == 0 ? "the null stream" : "stream " + std::to_string(timeline.id()),
       " holds no reference to block ", block.ptr, held ? ", which it has released already" : "");
}

/// The entry of a live block. An exclusive one gets it now, with the reference of `payer`.
Tracked& Policy::track(StreamPool& keeper, Node* node, StreamPool& payer) {
  if (node->state == Node::State::tracked) return tracked_.at(node);
  Tracked block{.node = node,
                .keeper = &keeper,
                .birth = {payer.timeline()->shared_from_this(), node->position},
                .payer = &payer};
  block.add_references(*payer.timeline(), 1);
  Tracked& kept = tracked_.emplace(node, std::move(block)).first->second;
  node->state = Node::State::tracked;
  return kept;
}

void Policy::share(const Block& block, const Stream& stream) {
  require_tracked("share", stream);
  Stamp birth;
  {
    const Section section(*this);
    require_live("share", block);
    birth = track(keeper_of(block), node_of(block), keeper_of(block)).birth;
  }
  order_after(stream, birth);  // It may block, so no lock is held.
  share_unordered(block, stream);
}

void Policy::share_unordered(const Block& block, const Stream& stream) {
  Timeline& timeline = timeline_of(stream);
  const Section section(*this);
  require_live("share", block);
  Tracked& tracked = track(keeper_of(block), node_of(block), keeper_of(block));
  tracked.add_references(timeline, 1);
  note(AllocatorAction::share, tracked, timeline);
}

void Policy::release_shared(const Block& block, Timeline& timeline) {
  const Section section(*this);
  require_reference("release", block, timeline);
  StreamPool& releaser = pool_of(timeline);
  Tracked& tracked = track(keeper_of(block), node_of(block), keeper_of(block));
  note(AllocatorAction::release, tracked, timeline);
  Tracked::Use& use = *tracked.use_of(timeline);
  --use.references;
  if (use.references > 0) return;
  use.stamp.position = timeline.now();
  if (tracked.held()) {
    // Polling makes a CUDA stream record an event now, and not behind its later work.
    timeline.poll(use.stamp.position);
    ++releaser.stats.local_recycles;
    return;
  }
  note(AllocatorAction::free, tracked, timeline);
  recycle(tracked, releaser);
}

/// After the last release of `block`.
void Policy::recycle(Tracked& block, StreamPool& releaser) {
  Timeline& timeline = *releaser.timeline();
  if (block.origin != Origin::adopted && block.node->size > 0) {
    enter(*block.payer).stats.allocated -= block.node->size;
  }
  block.node->state = Node::State::away;
  const bool ordered = block.blocker(timeline) == nullptr;
  const bool at_home = &timeline == &block.home();
  if (ordered && at_home) {
    ++releaser.stats.birth_recycles;
  } else if (ordered && block.origin == Origin::stream_pool) {
    ++releaser.stats.borrow_recycles;
    block.borrower = &releaser;
  } else {
    ++releaser.stats.local_recycles;
  }
  const bool pooled = block.origin == Origin::stream_pool;
  const bool returned = send_home(block);
  if (returned && pooled && !(ordered && at_home)) ++totals_.homecomings;
}

/// Returns a released block to its pool and destroys `block`, if all its uses are ordered before
/// that pool's stream. Otherwise adds it to `away_`, which must not have it yet, and returns false.
bool Policy::send_home(Tracked& block) {
  if (const Stamp* const blocker = block.blocker(block.home())) {
    block.awaited = *blocker;
    away_.insert(block);
    return false;
  }
  Node* const node = block.node;
  StreamPool& keeper = enter(*block.keeper);
  if (block.origin == Origin::stream_pool) {
    keeper.put(node, block.position_on(block.home()));
  } else {
    if (block.origin == Origin::adopted) {
      totals_.adopted -= node->size;
      if (block.deleter) due_deleters_.push_back(std::move(block.deleter));
    } else if (node->size > 0) {
      device_pool_->give(node->range());
    }
    keeper.drop_node(node);
  }
  tracked_.erase(node);
  return true;
}

/// Returns to their pools the released blocks that no other stream can still be using.
void Policy::settle() {
  device_pool_->settle();
  for (Tracked* block : away_.due()) {
    away_.erase(*block);
    const bool pooled = block->origin == Origin::stream_pool;
    const bool returned = send_home(*block);
    if (returned && pooled) ++totals_.homecomings;
  }
}

void Policy::detach(const Block& block, const Stream& stream) {
  Timeline& timeline = timeline_of(stream);
  const Section section(*this);
  require_reference("detach", block, timeline);
  StreamPool& host = pool_of(Timeline::null());
  Tracked& tracked = track(keeper_of(block), node_of(block), keeper_of(block));
  Tracked::Use& use = *tracked.use_of(timeline);
  use.stamp.position = timeline.now();
  const std::size_t references = std::exchange(use.references, 0);
  tracked.add_references(Timeline::null(), references);
  for (std::size_t i = 0; i < references; ++i) {
    note(AllocatorAction::share, tracked, Timeline::null());
    note(AllocatorAction::release, tracked, timeline);
  }
  if (tracked.origin != Origin::stream_pool) return;
  tracked.keeper->unlink(tracked.node);
  tracked.origin = Origin::device_pool;
  const std::size_t bytes = tracked.node->size;
  enter(*tracked.payer).stats.allocated -= bytes;
  tracked.payer = &host;
  raise_quota(host, bytes);
  host.stats.allocated += bytes;
  host.stats.peak_allocated = std::max(host.stats.peak_allocated, host.stats.allocated);
}

Block Policy::adopt(Range range, std::function<void()> deleter, const Stream& stream) {
  require(range.address != nullptr || range.size == 0, "adopt: ptr is null");
  require(range.size <= largest_request, "adopt: nbytes is ", range.size, ", more than 2^46");
  require_tracked("adopt", stream);
  Timeline& timeline = timeline_of(stream);
  const Section section(*this);
  settle();
  StreamPool& pool = pool_of(timeline);
  Node* const node = pool.make_node(range, Node::State::away);
  pool.issue(node, timeline.now());
  Tracked& tracked = track(pool, node, pool);
  tracked.origin = Origin::adopted;
  tracked.deleter = std::move(deleter);
  totals_.adopted += range.size;
  return handle_of(pool, node, range.size);
}

/// Only the allocator's own memory is recorded.
void Policy::note(AllocatorAction action, const Tracked& block, const Timeline& timeline) {
  if (block.origin == Origin::adopted || block.node->size == 0) return;
  recorder_.note(action, block.node->range(), timeline.id());
}

}  // namespace transduct::detail
