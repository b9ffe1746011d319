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

/// L1: the memory of one device, under a limit. All uses of its free memory are complete.
/// It is used under the allocator's shared lock.
class DevicePool {
 public:
  /// Whole free pages of a stream's pool, which its queued work may still use. They can move to a
  /// new range in that stream's order.
  struct Offer {
    const Stream& stream;
    std::vector<std::byte*> pages = {};
    /// How many were taken, from the front. They are then no longer the pool's, and the new range
    /// is in use up to the stream's present position.
    std::size_t taken = 0;
  };

  struct Request {
    std::size_t bytes = 0;
    /// Whether it may reserve more memory.
    bool may_grow = false;
    /// Whether a little more is welcome, to serve the next small requests.
    bool padded = false;
    /// If not null, the range must continue one that ends here.
    std::byte* after = nullptr;
    /// Used after the idle pages, and before new ones.
    Offer* offer = nullptr;
  };

  explicit DevicePool(std::size_t limit) : limit_(limit) {}
  virtual ~DevicePool() = default;

  /// Set by the allocator: calls its argument with none of the allocator's locks held. Only a pool
  /// that moves no pages uses it, when it grows or trims, to run the user's code.
  std::function<void(const std::function<void()>&)> run_unlocked;

  /// The memory, or an empty range.
  virtual Range take(const Request& request) = 0;
  /// Takes back any part of what it gave.
  virtual void give(Range range) = 0;
  /// Frees the old addresses of the moves that are complete.
  virtual void settle() {}
  /// Returns the idle memory to the system.
  virtual void trim() = 0;
  /// The bytes of free pages that it can move to any request.
  virtual std::size_t idle() const { return 0; }
  /// Whether it takes offers.
  virtual bool moves_pages() const { return false; }
  /// The unit to which a stream pool's request is padded, so that its next small requests hit.
  std::size_t padding_unit() const {
    constexpr std::size_t units_per_granule = 8;
    return std::max(granule() / units_per_granule, block_alignment);
  }
  /// The unit in which it reserves.
  virtual std::size_t granule() const = 0;
  /// What it has reserved, by address. No range that it gives spans two of these.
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
  std::size_t moved_ = 0;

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

/// Reserves address space and maps pages on demand. Idle pages move to where they are needed
/// before any new one is mapped, so it never holds more than were once in use together.
std::unique_ptr<DevicePool> make_paged_pool(std::unique_ptr<Pages> pages, std::size_t limit);

/// Carves up segments of the user's upstream, and returns the idle ones before it asks for more.
std::unique_ptr<DevicePool> make_upstream_pool(Upstream upstream, std::size_t limit);

}  // namespace transduct::detail
