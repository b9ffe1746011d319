#pragma once

#include <map>
#include <set>
#include <tuple>

#include "memory/tracked.hpp"

namespace transduct::detail {

/// A block's home is the pool that its memory belongs to. A released block is "away" while another
/// stream's use of it is neither complete nor ordered before the home's stream. A stream that is
/// already ordered after all its uses may reuse it meanwhile, and is its "borrower".
///
/// This holds the blocks that are away, indexed so that no request walks all of them.
/// Guarded by the allocator's shared lock.
class AwayBlocks {
 public:
  /// Files `block` under its `awaited` stamp and its `borrower`.
  void insert(Tracked& block);
  void erase(Tracked& block);
  /// Their total size, without adopted memory.
  std::size_t bytes() const { return bytes_; }

  /// The blocks whose awaited stamp is now complete or ordered before their home stream.
  std::vector<Tracked*> due() const;
  /// A block that `borrower` may reuse and that holds `bytes`, or null. Of the `count` best fits it
  /// is the one released last, whose return to its pool a reuse delays the least.
  Tracked* borrowed(const StreamPool& borrower, std::size_t bytes, std::size_t count) const;
  /// Blocks of at least `bytes` that `user` may use: of each borrower, and of the blocks with none,
  /// those among the largest `count`.
  std::vector<Tracked*> usable(const Timeline& user, std::size_t bytes, std::size_t count) const;

 private:
  using Waiting = std::set<std::pair<std::uint64_t, Tracked*>>;
  using BySize = std::map<std::pair<std::size_t, std::byte*>, Tracked*>;

  // By home stream and awaited stream, then by the awaited position.
  std::map<std::pair<Timeline*, Timeline*>, Waiting> waiting_;
  // By borrower. Only the memory of stream pools is listed here.
  std::map<const StreamPool*, BySize> reusable_;
  std::size_t bytes_ = 0;
};

}  // namespace transduct::detail
