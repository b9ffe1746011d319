#pragma once

#include <algorithm>
#include <vector>

#include "kernels/elements.hpp"

namespace transduct::detail::decode {

/// Keeps the `count` items with the greatest scores, which is how beam search prunes. `count` must
/// be at least 1. Of items that tie, those offered first are kept. A score of -inf is never kept.
template <class Item>
class TopScores {
 public:
  struct Entry {
    double score;
    int64_t arrival;
    Item item;
  };

  explicit TopScores(int64_t count) : count_(count) {}

  /// What a score must be above to be kept.
  double floor() const { return std::ssize(heap_) < count_ ? -infinity : heap_.front().score; }

  void offer(double score, const Item& item) {
    if (score <= floor()) return;
    if (std::ssize(heap_) == count_) {
      std::ranges::pop_heap(heap_, is_better);
      heap_.pop_back();
    }
    heap_.push_back({score, arrivals_, item});
    std::ranges::push_heap(heap_, is_better);
    ++arrivals_;
  }

  /// The items that were kept, best first.
  std::vector<Entry> sorted() && {
    std::ranges::sort_heap(heap_, is_better);
    return std::move(heap_);
  }

 private:
  static bool is_better(const Entry& a, const Entry& b) {
    return a.score != b.score ? a.score > b.score : a.arrival < b.arrival;
  }

  int64_t count_, arrivals_ = 0;
  std::vector<Entry> heap_;  // A heap with the worst item at its front.
};

}  // namespace transduct::detail::decode
