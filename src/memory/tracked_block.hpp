#pragma once

#include <functional>

#include "memory/stream_pool.hpp"

namespace transduct::detail {

/// The record of a block that the fast path can't handle: one that was shared with another stream,
/// borrowed from another stream's pool, taken straight from the device pool, or adopted. The record
/// lasts until the memory is back where it came from. The allocator's global lock guards it.
struct TrackedBlock {
  /// Where the memory came from, and so where it goes back to.
  enum class Origin { stream_pool, device_pool, adopted };

  /// One stream's count of references, and that stream's position at its last release, which is 0
  /// until it has made one.
  struct Use {
    Stamp stamp;
    std::size_t references = 0;
  };

  Node* node = nullptr;
  /// The pool that made the node. With `Origin::stream_pool`, the memory belongs to that pool too.
  StreamPool* owner = nullptr;
  Origin origin = Origin::stream_pool;
  std::vector<Use> uses = {};
  std::function<void()> deleter = {};  ///< Only adopted memory has one.

  // These two are used while the block is live.
  Stamp birth = {};                    ///< The stream and the position of the allocation.
  StreamPool* charged_pool = nullptr;  ///< The pool whose statistics count the block.

  // These two are used while the block is in PendingBlocks.
  StreamPool* borrower = nullptr;  ///< The pool whose stream may reuse the block, if any.
  Stamp awaited = {};              ///< A release that the block is waiting for.

  /// The stream that all uses must be ordered before, for the memory to go back. For memory of no
  /// stream's pool this is the null stream, which means that all uses must be complete.
  Timeline& owner_stream() const {
    return origin == Origin::stream_pool ? *owner->timeline() : Timeline::null();
  }

  Use* use_of(const Timeline& timeline) {
    for (Use& use : uses) {
      if (use.stamp.timeline.get() == &timeline) return &use;
    }
    return nullptr;
  }

  void add_references(Timeline& timeline, std::size_t count) {
    Use* use = use_of(timeline);
    if (use == nullptr) use = &uses.emplace_back(Use{{timeline.shared_from_this()}});
    use->references += count;
  }

  bool held() const {
    return std::ranges::any_of(uses, [](const Use& use) { return use.references > 0; });
  }

  /// A release that is neither complete nor ordered before the next work of `user`, or null.
  const Stamp* unordered_release(const Timeline& user) const {
    for (const auto& [stamp, references] : uses) {
      if (stamp.position > user.horizon(*stamp.timeline) &&
          !stamp.timeline->has_finished(stamp.position)) {
        return &stamp;
      }
    }
    return nullptr;
  }

  /// A position of `user` that all uses of the block lie before, or 0 if all are complete. The
  /// block must have no `unordered_release` for `user`.
  std::uint64_t position_on(const Timeline& user) const {
    std::uint64_t position = 0;
    for (const auto& [stamp, references] : uses) {
      if (stamp.position <= stamp.timeline->finished()) continue;
      position = std::max(position, stamp.timeline.get() == &user ? stamp.position : user.now());
    }
    return position;
  }
};

}  // namespace transduct::detail
