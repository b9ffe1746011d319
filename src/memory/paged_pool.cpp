// The device pool over virtual memory. It reserves large segments of addresses, and maps a page
// only when a range that it gives out touches that page. The page comes from the first of these
// sources:
//   1. An idle page, which is mapped elsewhere but wholly free. It is remapped at once.
//   2. A movable page of the requesting stream's pool. Queued work may still use its old address,
//      so that address stays mapped until the stream has passed the move.
//   3. A new page from the system, within the limit.
// `Pages::reserve` takes only addresses. DevicePool's `reserved` and `reservations` count the
// mapped pages.
#include <sys/resource.h>

#include <deque>

#include "memory/device_pool.hpp"
#include "runtime/stream_state.hpp"

namespace transduct::detail {
namespace {

constexpr std::size_t smallest_segment = std::size_t{64} << 20;
/// Up to this limit, one segment holds all of it, so that blocks can fill it with no gap between.
constexpr std::size_t largest_whole_limit = std::size_t{1} << 30;
/// A new segment has this many times the addresses now needed, so that few are ever made.
constexpr std::size_t segment_headroom = 8;
/// Under `ulimit -v`, a new segment has only the reserved memory divided by this, or the request's
/// size if that is more.
constexpr std::size_t limited_growth_divisor = 16;
/// How many of the best fits are compared for the pages that they lack.
constexpr std::size_t fits_compared = 8;

class PagedPool final : public DevicePool {
 public:
  PagedPool(std::unique_ptr<Pages> pages, std::size_t limit)
      : DevicePool(limit), pages_(std::move(pages)), page_size_(pages_->page_size()) {}

  ~PagedPool() override {
    for (const Range run : reservations()) pages_->unmap(run.address, run.size);
    for (const auto& [timeline, vacated] : vacated_) {
      for (const auto& [position, run] : vacated) pages_->unmap(run.address, run.size);
    }
    for (const Range segment : free_.segments()) pages_->unreserve(segment.address, segment.size);
  }

  Range take(const Request& request) override {
    // Choose a free range, in a new segment if need be, map the pages that it lacks, and count its
    // bytes as given out. `room` is in pages.
    const std::size_t room = (request.may_grow ? (limit() - reserved()) / page_size_ : 0) +
                             (request.movable != nullptr ? request.movable->pages.size() : 0);
    Range from = cheapest(request, room);
    if (!from && request.after == nullptr &&
        round_up(request.bytes, page_size_) / page_size_ <= idle_.size() + room) {
      from = add_segment(request.bytes);
    }
    if (!from) return {};
    Range range = front(from, request);
    const Range span = pages_of(range);
    // A moved page is safe only for the requesting stream, so no part of the last page is left
    // free.
    if (request.movable != nullptr && !used_.contains(span.end() - page_size_)) {
      range.size = span.end() - range.address;
    }
    const std::size_t moved_before = moved_;
    if (!back_with_pages(span, request.movable)) return {};
    for (auto page = used_.find(span.address); page != used_.end() && page->first < span.end();
         ++page) {
      if (page->second == 0) idle_.erase(page->first);
      page->second += overlap(page->first, range);
    }
    free_.remove(from, range.size);
    // A move leaves addresses with no memory behind them, which count against `ulimit -v`.
    if (moved_ != moved_before && address_space_is_limited()) unreserve_unmapped();
    return range;
  }

  void give(Range range) override {
    for (auto page = used_.find(page_of(range.address));
         page != used_.end() && page->first < range.end(); ++page) {
      page->second -= overlap(page->first, range);
      if (page->second == 0) idle_.insert(page->first);
    }
    free_.add(range);
  }

  void unmap_moved_pages() override {
    for (auto& [timeline, vacated] : vacated_) {
      while (!vacated.empty() && timeline->has_finished(vacated.front().first)) {
        const Range run = vacated.front().second;
        pages_->unmap(run.address, run.size);
        free_.add(run);
        vacated.pop_front();
      }
    }
    std::erase_if(vacated_, [](const auto& entry) { return entry.second.empty(); });
  }

  void trim() override {
    for (const Range run : runs_of({idle_.begin(), idle_.end()})) {
      pages_->unmap(run.address, run.size);
      forget(run);
    }
    unreserve_unmapped();
  }

  std::size_t idle() const override { return idle_.size() * page_size_; }
  bool moves_pages() const override { return true; }
  std::size_t granule() const override { return page_size_; }

  std::vector<Range> reservations() const override {
    std::vector<std::byte*> pages;
    pages.reserve(used_.size());
    for (const auto& [page, used] : used_) pages.push_back(page);
    return runs_of(std::move(pages));
  }

 private:
  /// The free range that needs the fewest pages mapped. `room` is how many pages can be had besides
  /// the idle ones. Returns an empty range if no candidate can get enough pages.
  Range cheapest(const Request& request, std::size_t room) const {
    Range best;
    std::size_t fewest = 0;
    for (const Range from : candidates(request, fits_compared)) {
      const Range span = pages_of(front(from, request));
      std::size_t lacking = span.size / page_size_, donors = idle_.size();
      for (auto page = used_.lower_bound(span.address);
           page != used_.end() && page->first < span.end(); ++page) {
        --lacking;
        if (page->second == 0) --donors;  // This idle page is needed where it is.
      }
      if (lacking == 0) return from;
      if (lacking <= donors + room && (!best || lacking < fewest)) {
        best = from;
        fewest = lacking;
      }
    }
    return best;
  }

  /// Reserves addresses for at least `bytes`, and asks for half as many after each refusal. Returns
  /// an empty range if even `bytes` is refused.
  Range add_segment(std::size_t bytes) {
    unreserve_empty_segments();
    const std::size_t whole_limit = limit() <= largest_whole_limit ? limit() : 0;
    const std::size_t ample =
        std::max({segment_headroom * (bytes + reserved()), smallest_segment, whole_limit});
    const std::size_t frugal = reserved() / limited_growth_divisor;
    for (std::size_t wanted = address_space_is_limited() ? frugal : ample;; wanted /= 2) {
      const std::size_t size = round_up(std::max(wanted, bytes), page_size_);
      if (std::byte* address = pages_->reserve(size)) {
        free_.add_segment({address, size});
        return {address, size};
      }
      if (wanted <= bytes) return {};
    }
  }

  /// Where the pages that a span lacks come from.
  struct Supply {
    std::vector<Pages::Move> idle;
    std::vector<Pages::Move> from_stream;
    std::vector<Range> mapped;  // Every run mapped so far: the targets of the moves, and new pages.
  };

  /// Maps the unmapped pages of `span`. If it can't, it changes nothing and returns false.
  bool back_with_pages(Range span, MovablePages* movable) {
    Supply supply;
    const auto undo = [&] {
      for (const Range run : supply.mapped) pages_->unmap(run.address, run.size);
      return false;
    };
    try {
      if (!begin_supply(span, movable, supply)) return undo();
      if (!supply.from_stream.empty()) pages_->finish_moves(supply.from_stream, movable->stream);
    } catch (...) {
      undo();
      throw;
    }
    if (!supply.idle.empty()) pages_->finish_moves(supply.idle, Stream());
    for (const Range run : origins_of(supply.idle)) {
      pages_->unmap(run.address, run.size);
      forget(run);
    }
    for (const Range run : origins_of(supply.from_stream)) {
      Timeline& timeline = timeline_of(movable->stream);
      vacated_[timeline.shared_from_this()].emplace_back(timeline.now(), run);
      forget(run);
      movable->taken += run.size / page_size_;
    }
    moved_ += (supply.idle.size() + supply.from_stream.size()) * page_size_;
    for (const Range run : supply.mapped) {
      for (std::byte* page = run.address; page < run.end(); page += page_size_)
        used_.emplace(page, 0);
      note_reserved(run);
    }
    return true;
  }

  /// Fills each gap of `span` with idle pages, then movable ones, then new ones. Returns false if
  /// the back end has no memory; the caller then unmaps `supply.mapped`.
  bool begin_supply(Range span, const MovablePages* movable, Supply& supply) {
    auto donor = idle_.rbegin();
    for (const Range gap : gaps_in(span)) {
      std::vector<Pages::Move> moves;
      for (std::byte* page = gap.address; page < gap.end(); page += page_size_) {
        while (donor != idle_.rend() && *donor >= span.address && *donor < span.end()) ++donor;
        if (donor != idle_.rend()) {
          moves.push_back({*donor, page});
          supply.idle.push_back(moves.back());
          ++donor;
        } else if (movable != nullptr && supply.from_stream.size() < movable->pages.size()) {
          moves.push_back({movable->pages[supply.from_stream.size()], page});
          supply.from_stream.push_back(moves.back());
        } else {
          break;
        }
      }
      const Range moved{gap.address, moves.size() * page_size_};
      if (moved) {
        if (!pages_->begin_moves(moves)) return false;
        supply.mapped.push_back(moved);
      }
      if (const Range fresh{moved.end(), gap.size - moved.size}) {
        if (!pages_->map(fresh.address, fresh.size)) return false;
        supply.mapped.push_back(fresh);
      }
    }
    return true;
  }

  std::vector<Range> origins_of(const std::vector<Pages::Move>& moves) const {
    std::vector<std::byte*> pages(moves.size());
    std::ranges::transform(moves, pages.begin(), &Pages::Move::from);
    return runs_of(std::move(pages));
  }

  /// Stops counting pages that have moved or gone.
  void forget(Range run) {
    used_.erase(used_.lower_bound(run.address), used_.lower_bound(run.end()));
    idle_.erase(idle_.lower_bound(run.address), idle_.lower_bound(run.end()));
    note_unreserved(run);
  }

  void unreserve_empty_segments() {
    for (const Range segment : free_.free_segments()) {
      const auto page = used_.lower_bound(segment.address);
      if (page != used_.end() && page->first < segment.end()) continue;
      free_.remove_segment(segment);
      pages_->unreserve(segment.address, segment.size);
    }
  }

  /// Gives back the free addresses that have no memory behind them, as far as the back end can.
  void unreserve_unmapped() {
    if (!pages_->unreserves_parts()) return unreserve_empty_segments();
    const bool addresses_are_ample = !address_space_is_limited();
    for (const Range free : free_.best_fits(page_size_, SIZE_MAX)) {
      // Without the addresses after a partly used page, no larger block could use the rest of it.
      if (addresses_are_ample && padding(free.address, page_size_) > 0) continue;
      for (const Range gap : gaps_in(whole_pages(free, page_size_))) {
        free_.cut_out(gap);
        pages_->unreserve(gap.address, gap.size);
      }
    }
  }

  /// The runs of pages in `span` that are not mapped.
  std::vector<Range> gaps_in(Range span) const {
    std::vector<Range> gaps;
    std::byte* start = span.address;
    for (auto page = used_.lower_bound(start); start < span.end(); ++page) {
      const bool is_last = page == used_.end() || page->first >= span.end();
      std::byte* const end = is_last ? span.end() : page->first;
      if (end > start) gaps.push_back({start, static_cast<std::size_t>(end - start)});
      if (is_last) break;
      start = end + page_size_;
    }
    return gaps;
  }

  /// Joins neighbouring pages into runs, because each call to CUDA may block, whatever its size.
  std::vector<Range> runs_of(std::vector<std::byte*> pages) const {
    std::ranges::sort(pages);
    std::vector<Range> runs;
    for (std::byte* page : pages) {
      if (runs.empty() || runs.back().end() != page || !joins_at(page)) runs.push_back({page, 0});
      runs.back().size += page_size_;
    }
    return runs;
  }

  std::byte* page_of(std::byte* address) const {
    return address - reinterpret_cast<std::uintptr_t>(address) % page_size_;
  }

  Range pages_of(Range range) const {
    std::byte* const first = page_of(range.address);
    return {first, round_up(static_cast<std::size_t>(range.end() - first), page_size_)};
  }

  std::size_t overlap(std::byte* page, Range range) const {
    return std::min(page + page_size_, range.end()) - std::max(page, range.address);
  }

  std::unique_ptr<Pages> pages_;
  const std::size_t page_size_;
  std::map<std::byte*, std::size_t> used_;  // How many bytes of each mapped page are given out.
  std::set<std::byte*> idle_;               // The mapped pages with no byte given out.
  // The old addresses of pages that move in stream order, with the position that frees each.
  std::map<std::shared_ptr<Timeline>, std::deque<std::pair<std::uint64_t, Range>>> vacated_;
};

}  // namespace

bool address_space_is_limited() {
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

std::unique_ptr<DevicePool> make_paged_pool(std::unique_ptr<Pages> pages, std::size_t limit) {
  return std::make_unique<PagedPool>(std::move(pages), limit);
}

}  // namespace transduct::detail
