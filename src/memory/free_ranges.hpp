#pragma once

#include <map>
#include <set>
#include <vector>

#include "memory/range.hpp"

namespace transduct::detail {

/// The free parts of some segments of address space. Neighbours merge, but never across segments.
class FreeRanges {
 public:
  void add_segment(Range segment);
  /// Forgets a segment that is wholly free.
  void remove_segment(Range segment);
  /// Forgets a part of a free range. What is left of its segment on either side is a segment.
  void cut_out(Range part);
  std::vector<Range> segments() const;
  std::vector<Range> free_segments() const;
  bool starts_segment(std::byte* address) const { return segments_.contains(address); }

  /// Marks a part of a segment as free.
  void add(Range range);
  /// Removes the first `bytes` of a free range.
  void remove(Range range, std::size_t bytes);
  /// The free range that starts at `address`, or an empty range.
  Range at(std::byte* address) const;
  /// The `count` smallest ranges that hold `bytes`.
  std::vector<Range> best_fits(std::size_t bytes, std::size_t count) const;

 private:
  std::map<std::byte*, std::size_t> segments_;    // Start to size, whether free or not.
  std::map<std::byte*, std::size_t> by_address_;  // Start to size, for each free range.
  std::set<std::pair<std::size_t, std::byte*>> by_size_;
};

}  // namespace transduct::detail
