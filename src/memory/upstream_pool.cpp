// L1 over the user's upstream, which is called with none of the allocator's locks held: it may
// release blocks, as a garbage collector does, or wait for a thread that uses the allocator.
#include <atomic>
#include <mutex>

#include "memory/device_pool.hpp"
#include "runtime/os/polling.hpp"

namespace transduct::detail {
namespace {

/// Threads take turns at the upstream, which need not be thread-safe. If it is, one that has waited
/// this long for a single turn to end goes ahead, since that turn may be waiting for it.
constexpr std::chrono::seconds longest_turn{2};

class UpstreamPool final : public DevicePool {
 public:
  UpstreamPool(Upstream upstream, std::size_t limit)
      : DevicePool(limit),
        upstream_(std::move(upstream)),
        granule_(granule_for(limit, block_alignment)) {}

  ~UpstreamPool() override {
    for (const auto& [aligned, held] : segments_) upstream_.release(held.address, held.size);
  }

  Range take(const Request& request) override {
    std::vector<Range> fits = candidates(request, 1);
    if (fits.empty() && request.may_grow && request.after == nullptr) {
      const Turn turn = await_turn();
      if (candidates(request, 1).empty()) {  // The turn before may have brought enough.
        trim();
        grow(request.bytes);
      }
      fits = candidates(request, 1);
    }
    if (fits.empty()) return {};
    const Range range = front(fits[0], request);
    free_.remove(fits[0], range.size);
    return range;
  }

  void give(Range range) override { free_.add(range); }

  void trim() override {
    if (free_.free_segments().empty()) return;
    const Turn turn = await_turn();
    std::vector<Range> idle;
    for (const Range segment : free_.free_segments()) {
      const Range held = segments_.extract(segment.address).mapped();
      free_.remove_segment(segment);
      note_unreserved(held);
      idle.push_back(held);
    }
    run_unlocked([&] {
      for (const Range held : idle) upstream_.release(held.address, held.size);
    });
  }

  std::size_t granule() const override { return granule_; }

  std::vector<Range> reservations() const override {
    std::vector<Range> all;
    all.reserve(segments_.size());
    for (const auto& [aligned, held] : segments_) all.push_back(held);
    return all;
  }

 private:
  using Turn = std::unique_lock<std::recursive_mutex>;

  Turn await_turn() {
    Turn turn(turn_, std::defer_lock);
    run_unlocked([&] {
      std::uint64_t awaited = turns_;
      os::Deadline deadline(longest_turn);
      os::poll_until([&] {
        if (const std::uint64_t present = turns_; present != awaited) {
          awaited = present;
          deadline = os::Deadline(longest_turn);
        }
        return turn.try_lock() || (upstream_.is_thread_safe && deadline.passed());
      });
      if (turn.owns_lock()) ++turns_;
    });
    return turn;
  }

  /// What the upstream gives for `size` bytes, which count against the limit while it is asked.
  Range ask(std::size_t size) {
    if (size > limit() - reserved() - being_asked_) return {};
    void* address = nullptr;
    being_asked_ += size;
    try {
      run_unlocked([&] { address = upstream_.allocate(size); });
    } catch (...) {
      being_asked_ -= size;
      throw;
    }
    being_asked_ -= size;
    return {static_cast<std::byte*>(address), size};
  }

  void grow(std::size_t bytes) {
    // A whole granule for small requests to share, or else just enough.
    if (bytes < granule_ && add_segment(granule_, bytes)) return;
    const std::size_t slack = slack_;
    if (add_segment(bytes + slack, bytes)) return;
    // If that attempt showed that the upstream aligns less than we do, ask for more.
    if (slack_ != slack) add_segment(bytes + slack_, bytes);
  }

  /// Asks for `size` bytes, and keeps them if they hold an aligned block of `bytes`.
  bool add_segment(std::size_t size, std::size_t bytes) {
    const Range held = ask(size);
    if (held.address == nullptr) return false;
    const std::size_t head = padding(held.address, block_alignment);
    const Range aligned{held.address + head, (size - head) / block_alignment * block_alignment};
    if (head > 0) slack_ = block_alignment;
    if (aligned.size < bytes) {
      run_unlocked([&] { upstream_.release(held.address, size); });
      return false;
    }
    segments_.emplace(aligned.address, held);
    free_.add_segment(aligned);
    note_reserved(held);
    return true;
  }

  const Upstream upstream_;
  const std::size_t granule_;
  std::recursive_mutex turn_;
  std::atomic<std::uint64_t> turns_{0};  // How many have begun.
  std::size_t being_asked_ = 0;
  std::size_t slack_ = 0;  // Extra bytes to ask of an upstream that has aligned less than we do.
  std::map<std::byte*, Range> segments_;  // What the upstream gave, by its first aligned address.
};

}  // namespace

std::unique_ptr<DevicePool> make_upstream_pool(Upstream upstream, std::size_t limit) {
  return std::make_unique<UpstreamPool>(std::move(upstream), limit);
}

}  // namespace transduct::detail
