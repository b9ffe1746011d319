#pragma once

#include <chrono>
#include <deque>

#include "memory/range.hpp"
#include "transduct/allocator_stats.hpp"

namespace transduct::detail {

/// Keeps an allocator's latest records, up to a capacity. The allocator's global lock guards it.
class Recorder {
 public:
  void start(std::size_t capacity) {
    records_.clear();
    capacity_ = capacity;
  }
  void stop() { capacity_ = 0; }
  bool active() const { return capacity_ > 0; }
  const std::deque<AllocatorRecord>& records() const { return records_; }

  /// `stream` is a stream's id. It is 0 for the null stream, and for an action of no stream.
  void note(AllocatorAction action, Range range, std::uint64_t stream = 0) {
    if (!active()) return;
    if (records_.size() == capacity_) records_.pop_front();
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    records_.push_back({action, stream, reinterpret_cast<std::uintptr_t>(range.address), range.size,
                        static_cast<std::uint64_t>(now / std::chrono::microseconds(1))});
  }

 private:
  std::deque<AllocatorRecord> records_;
  std::size_t capacity_ = 0;  // In records, or 0 while not recording.
};

}  // namespace transduct::detail
