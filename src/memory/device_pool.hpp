#pragma once

#include <algorithm>
#include <functional>
#include <memory>

#include "memory/free_ranges.hpp"
#include "memory/pages.hpp"
#include "memory/recorder.hpp"
#include "transduct/allocator.hpp"

namespace transduct::detail {

/// The size of a transparent huge page on the host, and of a page on CUDA.
inline constexpr std::size_t huge_page = std::size_t{2} << 20;

/// The memory that the allocator has reserved on one device, up to a limit. The streams' pools take
/// ranges from it, and give back only ranges whose uses are complete, so its free memory suits any
/// stream. The allocator's global lock guards it. PagedPool and UpstreamPool implement it.
class DevicePool {
 public:
  /// Whole free pages of a stream's pool, which the stream's queued work may still be using. The
  /// device pool may remap them into a new range for that stream, by a move queued on the stream.
  struct MovablePages {
    const Stream& stream;
    std::vector<std::byte*> pages = {};
    /// `take` sets this to the number of pages that it used, from the front of `pages`. They leave
    /// the stream's pool, and the new range counts as in use up to the stream's present position.
    std::size_t taken = 0;
  };

  struct Request {
    std::size_t bytes = 0;
    /// Whether the device pool may reserve more memory for the request.
    bool may_grow = false;
    /// Whether the range may be a little larger, to serve the stream's next small requests too.
    bool padded = false;
    /// If this is not null, the range must start here, so that it extends a block that ends here.
    std::byte* after = nullptr;
    /// If this is not null, these pages are used after the idle pages and before any new page.
    MovablePages* movable = nullptr;
  };

  explicit DevicePool(std::size_t limit) : limit_(limit) {}
  virtual ~DevicePool() = default;

  /// The allocator sets this to a function that calls its argument with none of the allocator's
  /// locks held. UpstreamPool calls the user's code through it, so other threads may change the
  /// allocator during its `take` and `trim`.
  std::function<void(const std::function<void()>&)> run_unlocked;

  /// Returns memory for the request, or an empty range if there is none.
  virtual Range take(const Request& request) = 0;
  /// Takes back any part of a range that `take` returned.
  virtual void give(Range range) = 0;
  /// Frees the old addresses of the moves that are complete.
  virtual void unmap_moved_pages() {}
  /// Returns the idle memory to the system.
  virtual void trim() = 0;
  /// The bytes in idle pages, which are mapped but wholly free, and can be remapped to any address.
  virtual std::size_t idle() const { return 0; }
  /// Whether `take` can use `Request::movable`.
  virtual bool moves_pages() const { return false; }
  /// The unit to which a stream pool's request is padded, to serve its next small requests.
  std::size_t padding_unit() const {
    constexpr std::size_t units_per_granule = 8;
    return std::max(granule() / units_per_granule, block_alignment);
  }
  /// The unit in which memory is reserved.
  virtual std::size_t granule() const = 0;
  /// The reserved ranges, by address. No range that `take` returns spans two of them.
  virtual std::vector<Range> reservations() const = 0;

  /// Whether the ranges on either side of `address` may be joined.
  bool joins_at(std::byte* address) const { return !free_.starts_segment(address); }
  /// The free bytes that could continue a range which ends at `address`.
  std::size_t free_after(std::byte* address) const {
    return joins_at(address) ? free_.at(address).size : 0;
  }
  std::size_t limit() const { return limit_; }
  std::size_t reserved() const { return reserved_; }
  std::size_t peak_reserved() const { return peak_reserved_; }
  std::size_t moved() const { return moved_; }
  Recorder& recorder() { return recorder_; }

 protected:
  /// The free ranges that could serve `request`, best fit first.
  std::vector<Range> candidates(const Request& request, std::size_t count) const {
    if (request.after == nullptr) return free_.best_fits(request.bytes, count);
    if (free_after(request.after) < request.bytes) return {};
    return {free_.at(request.after)};
  }

  /// The front of the free range `from` that serves `request`. Padding never needs another page.
  Range front(Range from, const Request& request) const {
    const std::size_t unit = padding_unit();
    const std::size_t extra = request.padded ? padding(from.address + request.bytes, unit) : 0;
    return {from.address, std::min(from.size, request.bytes + extra)};
  }

  void note_reserved(Range range) {
    reserved_ += range.size;
    peak_reserved_ = std::max(peak_reserved_, reserved_);
    recorder_.note(AllocatorAction::reserve, range);
  }

  void note_unreserved(Range range) {
    reserved_ -= range.size;
    recorder_.note(AllocatorAction::unreserve, range);
  }

  FreeRanges free_;
  std::size_t moved_ = 0;  // The bytes of all the pages that were ever remapped.

 private:
  const std::size_t limit_;
  std::size_t reserved_ = 0;
  std::size_t peak_reserved_ = 0;
  Recorder recorder_;
};

/// The unit of reservation: a huge page, or a smaller power of two if `limit` holds few of those.
inline std::size_t granule_for(std::size_t limit, std::size_t smallest) {
  constexpr std::size_t fewest_granules = 64;  // A partly used one wastes under 2 % of the limit.
  std::size_t granule = huge_page;
  while (granule > smallest && granule > limit / fewest_granules) granule /= 2;
  return granule;
}

/// Whether unused addresses cost the process something, as they do under `ulimit -v`.
bool address_space_is_limited();

/// A device pool that reserves address space and maps pages on demand. It remaps idle pages to
/// where they are needed before it maps a new one, so it never holds more pages than were once in
/// use.
std::unique_ptr<DevicePool> make_paged_pool(std::unique_ptr<Pages> pages, std::size_t limit);

/// A device pool that splits up segments from the user's upstream allocator. It returns the wholly
/// free segments before it asks for another.
std::unique_ptr<DevicePool> make_upstream_pool(Upstream upstream, std::size_t limit);

}  // namespace transduct::detail
