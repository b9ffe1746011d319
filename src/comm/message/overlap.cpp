// Every byte of a strided array is at its lowest address plus some steps of each stride. So whether
// two arrays overlap is a question of whether such steps can add up to a given distance.
#include "comm/message/overlap.hpp"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <map>
#include <vector>

namespace transduct::detail::comm {
namespace {

/// For each stride in bytes, largest first, the most steps that can be taken with it.
using StepCounts = std::map<std::int64_t, std::int64_t, std::greater<>>;

void add_steps(const Footprint& array, StepCounts& steps) {
  if (array.layout == nullptr) {
    steps[1] += static_cast<std::int64_t>(array.last - array.first);
    return;
  }
  steps[1] += array.layout->word - 1;
  for (int d = 0; d < array.layout->dimensions; ++d) {
    const std::int64_t stride = std::abs(array.layout->strides[d]);
    if (stride != 0) steps[stride] += array.layout->extents[d] - 1;
  }
}

/// Searches for steps that add up to a distance, depth first and from the largest stride down.
class StepSearch {
 public:
  explicit StepSearch(const StepCounts& steps) {
    for (const auto& [stride, most] : steps) levels_.push_back({stride, most, 0});
    for (std::size_t i = levels_.size() - 1; i > 0; --i) {
      levels_[i - 1].reach_below = levels_[i].reach_below + levels_[i].stride * levels_[i].most;
    }
  }

  bool may_reach(std::int64_t distance, std::size_t depth = 0) {
    if (depth == levels_.size()) return distance == 0;
    const Level& level = levels_[depth];
    for (std::int64_t count = std::min(level.most, distance / level.stride); count >= 0; --count) {
      const std::int64_t rest = distance - count * level.stride;
      if (rest > level.reach_below) return false;
      --tries_left_;
      if (tries_left_ < 0 || may_reach(rest, depth + 1)) return true;
    }
    return false;
  }

 private:
  struct Level {
    std::int64_t stride;
    std::int64_t most;
    std::int64_t reach_below;  // The distance that all the smaller strides can cover together.
  };

  static constexpr int most_tries = 1'000'000;

  std::vector<Level> levels_;
  int tries_left_ = most_tries;
};

}  // namespace

Footprint::Footprint(const std::byte* data, std::uint64_t bytes, const Strided* layout)
    : first(reinterpret_cast<std::uintptr_t>(data)),
      last(first + (layout != nullptr ? layout->word : bytes) - 1),
      layout(layout) {
  if (layout == nullptr) return;
  for (int d = 0; d < layout->dimensions; ++d) {
    const std::int64_t span = layout->strides[d] * (layout->extents[d] - 1);
    if (span < 0) {
      first += span;
    } else {
      last += span;
    }
  }
}

bool overlap(const Footprint& one, const Footprint& other) {
  if (one.last < other.first || other.last < one.first) return false;
  // The arrays share a byte if some steps up from the first byte of `one` meet some steps down from
  // the last byte of `other`.
  StepCounts steps;
  add_steps(one, steps);
  add_steps(other, steps);
  return StepSearch(steps).may_reach(static_cast<std::int64_t>(other.last - one.first));
}

}  // namespace transduct::detail::comm
