#include "memory/free_ranges.hpp"

#include <array>

namespace transduct::detail {

void FreeRanges::add_segment(Range segment) {
  segments_.emplace(segment.address, segment.size);
  add(segment);
}

void FreeRanges::remove_segment(Range segment) {
  remove(segment, segment.size);
  segments_.erase(segment.address);
}

void FreeRanges::cut_out(Range part) {
  const auto holder = [&](const std::map<std::byte*, std::size_t>& ranges) {
    const auto found = std::prev(ranges.upper_bound(part.address));
    return Range{found->first, found->second};
  };
  const auto sides = [&](Range whole) {
    return std::array{Range{whole.address, static_cast<std::size_t>(part.address - whole.address)},
                      Range{part.end(), static_cast<std::size_t>(whole.end() - part.end())}};
  };
  const Range segment = holder(segments_), free = holder(by_address_);
  segments_.erase(segment.address);
  for (const Range side : sides(segment)) {
    if (side) segments_.emplace(side.address, side.size);
  }
  remove(free, free.size);
  for (const Range side : sides(free)) {
    if (side) add(side);
  }
}

std::vector<Range> FreeRanges::segments() const {
  std::vector<Range> all;
  all.reserve(segments_.size());
  for (const auto& [address, size] : segments_) all.push_back({address, size});
  return all;
}

std::vector<Range> FreeRanges::free_segments() const {
  std::vector<Range> found;
  for (const auto& [address, size] : segments_) {
    if (at(address).size == size) found.push_back({address, size});
  }
  return found;
}

void FreeRanges::add(Range range) {
  if (const Range next = at(range.end()); next && !starts_segment(next.address)) {
    remove(next, next.size);
    range.size += next.size;
  }
  if (auto after = by_address_.lower_bound(range.address);
      after != by_address_.begin() && !starts_segment(range.address)) {
    --after;
    if (const Range previous{after->first, after->second}; previous.end() == range.address) {
      remove(previous, previous.size);
      range = {previous.address, previous.size + range.size};
    }
  }
  by_address_.emplace(range.address, range.size);
  by_size_.emplace(range.size, range.address);
}

void FreeRanges::remove(Range range, std::size_t bytes) {
  by_address_.erase(range.address);
  by_size_.erase({range.size, range.address});
  if (bytes == range.size) return;
  by_address_.emplace(range.address + bytes, range.size - bytes);
  by_size_.emplace(range.size - bytes, range.address + bytes);
}

Range FreeRanges::at(std::byte* address) const {
  const auto found = by_address_.find(address);
  return found == by_address_.end() ? Range() : Range{address, found->second};
}

std::vector<Range> FreeRanges::best_fits(std::size_t bytes, std::size_t count) const {
  std::vector<Range> found;
  for (auto fit = by_size_.lower_bound({bytes, nullptr});
       fit != by_size_.end() && found.size() < count; ++fit) {
    found.push_back({fit->second, fit->first});
  }
  return found;
}

}  // namespace transduct::detail
