// The device pool over the user's upstream allocator. The upstream is called with none of our
// allocator's locks held, because it may release blocks, as a garbage collector does, or wait for a
// thread that is using our allocator.
#include <atomic>
#include <mutex>

#include "memory/device_pool.hpp"
#include "runtime/os/polling.hpp"

namespace transduct::detail {
namespace {

/// A mutex lets one thread at a time call the upstream, which need not be thread-safe. But the
/// thread in the upstream may be waiting for a thread that wants the mutex. So if the upstream is
/// thread-safe, a thread goes ahead without the mutex once one holder has kept it for this long.
constexpr std::chrono::seconds longest_hold{2};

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
      const UpstreamLock lock = lock_upstream();
      if (candidates(request, 1).empty()) {  // Another thread may have grown the pool.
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
    const UpstreamLock lock = lock_upstream();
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
  using UpstreamLock = std::unique_lock<std::recursive_mutex>;

  /// Waits for a turn at the upstream, with the allocator's locks dropped. The result does not own
  /// the mutex if the thread went ahead after `longest_hold`.
  UpstreamLock lock_upstream() {
    UpstreamLock lock(upstream_mutex_, std::defer_lock);
    run_unlocked([&] {
      std::uint64_t awaited = times_locked_;
      os::Deadline deadline(longest_hold);
      os::poll_until([&] {
        if (const std::uint64_t present = times_locked_; present != awaited) {
          awaited = present;
          deadline = os::Deadline(longest_hold);
        }
        return lock.try_lock() || (upstream_.is_thread_safe && deadline.passed());
      });
      if (lock.owns_lock()) ++times_locked_;
    });
    return lock;
  }

  /// Asks the upstream for `size` bytes. They count against the limit while the locks are dropped.
  /// The address is null if the limit or the upstream refuses.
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
    // A small request first asks for a whole granule, which later small requests can share.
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
  std::recursive_mutex upstream_mutex_;         // Recursive, since `take` calls `trim`.
  std::atomic<std::uint64_t> times_locked_{0};  // A change shows that the mutex has a new holder.
  std::size_t being_asked_ = 0;
  std::size_t slack_ = 0;  // Extra bytes to ask of an upstream that has aligned less than we do.
  std::map<std::byte*, Range> segments_;  // What the upstream gave, by its first aligned address.
};

}  // namespace

std::unique_ptr<DevicePool> make_upstream_pool(Upstream upstream, std::size_t limit) {
  return std::make_unique<UpstreamPool>(std::move(upstream), limit);
}

}  // namespace transduct::detail
