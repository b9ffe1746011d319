#pragma once

#include <functional>

#include "memory/stream_pool.hpp"

namespace transduct::detail {

/// What a block needs beyond its node once more than its pool's stream is involved.
/// Guarded by the allocator's shared lock.
struct Tracked {
  enum class Origin { stream_pool, device_pool, adopted };

  /// A stream's references, and the stamp of its last release.
  struct Use {
    Stamp stamp;
    std::size_t references = 0;
  };

  Node* node = nullptr;
  /// The pool that made the node. From a stream pool, the memory is that pool's too.
  StreamPool* keeper = nullptr;
  Origin origin = Origin::stream_pool;
  std::vector<Use> uses = {};
  std::function<void()> deleter = {};

  // While it is live:
  Stamp birth = {};             ///< Where it was allocated.
  StreamPool* payer = nullptr;  ///< The pool whose statistics count it.

  // While it is away (see AwayBlocks):
  StreamPool* borrower = nullptr;  ///< The pool whose stream may reuse it, if any.
  Stamp awaited = {};              ///< A stamp that keeps it from going home.

  /// The stream that all uses must be ordered before, for the block to go home.
  Timeline& home() const {
    return origin == Origin::stream_pool ? *keeper->timeline() : Timeline::null();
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
  const Stamp* blocker(const Timeline& user) const {
    for (const auto& [stamp, references] : uses) {
      if (stamp.position > user.horizon(*stamp.timeline) &&
          !stamp.timeline->has_finished(stamp.position)) {
        return &stamp;
      }
    }
    return nullptr;
  }

  /// A position of `user`, which has no blocker, that all the uses lie before.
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
