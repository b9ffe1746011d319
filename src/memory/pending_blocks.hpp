#pragma once

#include <map>
#include <set>
#include <tuple>

#include "memory/tracked_block.hpp"

namespace transduct::detail {

/// The released blocks that can't go back to their owner's pool yet, because another stream's use
/// of them is neither complete nor ordered before the owner's stream. If all uses of such a block
/// are ordered before the stream that released it last, that stream is the block's borrower: it may
/// reuse the block in the meantime.
///
/// The blocks are indexed so that no request walks all of them. The global lock guards this class.
class PendingBlocks {
 public:
  /// Files `block` under its `awaited` stamp and its `borrower`. Neither may change before `erase`.
  void insert(TrackedBlock& block);
  void erase(TrackedBlock& block);
  /// The blocks' total size, without adopted memory.
  std::size_t bytes() const { return bytes_; }

  /// The blocks whose awaited stamp is now complete or ordered before their owner's stream. Such a
  /// block may still have another release to wait for.
  std::vector<TrackedBlock*> returnable() const;
  /// A block that `borrower` may reuse and that holds `bytes`, or null. Of the `count` best fits it
  /// is the one released last, whose return to its pool a reuse delays the least.
  TrackedBlock* borrowed(const StreamPool& borrower, std::size_t bytes, std::size_t count) const;
  /// Blocks of at least `bytes` whose uses are all complete or ordered before `user`. Only the
  /// `count` largest blocks of each borrower, and of those with no borrower, are looked at.
  std::vector<TrackedBlock*> usable(const Timeline& user, std::size_t bytes,
                                    std::size_t count) const;

 private:
  using Waiting = std::set<std::pair<std::uint64_t, TrackedBlock*>>;
  using BySize = std::map<std::pair<std::size_t, std::byte*>, TrackedBlock*>;

  // All the blocks, by the owner's stream and the awaited stream, and then by the awaited position.
  std::map<std::pair<Timeline*, Timeline*>, Waiting> waiting_;
  // The blocks that came from stream pools, by borrower (or null), and then by size.
  std::map<const StreamPool*, BySize> reusable_;
  std::size_t bytes_ = 0;
};

}  // namespace transduct::detail
