// L1 over reserved address space.
#include <deque>

#include "memory/device_pool.hpp"
#include "runtime/stream_state.hpp"

namespace transduct::detail {
namespace {

constexpr std::size_t smallest_segment = std::size_t{1} << 30;
/// A new segment has this many times the addresses now needed, so that few are ever made.
constexpr std::size_t segment_headroom = 8;
/// How many of the best fits are compared for the pages that they lack.
constexpr std::size_t fits_compared = 8;

class PagedPool final : public DevicePool {
 public:
  PagedPool(std::unique_ptr<Pages> pages, std::size_t limit)
      : DevicePool(limit), pages_(std::move(pages)), page_size_(pages_->page_size()) {}

  ~PagedPool() override {
    for (const Range run : reservations()) pages_->unmap(run.address, run.size);
    for (const auto& [timeline, vacated] : vacated_) {
      for (const auto& [position, page] : vacated) pages_->unmap(page, page_size_);
    }
    for (const auto& [address, size] : segments_) pages_->unreserve(address, size);
  }

  Range take(const Request& request) override {
    const std::size_t room = (request.may_grow ? (limit() - reserved()) / page_size_ : 0) +
                             (request.offer != nullptr ? request.offer->pages.size() : 0);
    Range from = cheapest(request, room);
    if (!from && request.after == nullptr &&
        round_up(request.bytes, page_size_) / page_size_ <= idle_.size() + room) {
      from = add_segment(request.bytes);
    }
    if (!from) return {};
    Range range = front(from, request);
    const Range span = pages_of(range);
    // An offered page is safe only for the offering stream, so the range takes all of the last one.
    if (request.offer != nullptr && !used_.contains(span.end() - page_size_)) {
      range.size = span.end() - range.address;
    }
    if (!back_with_pages(span, request.offer)) return {};
    for (auto page = used_.find(span.address); page != used_.end() && page->first < span.end();
         ++page) {
      if (page->second == 0) idle_.erase(page->first);
      page->second += overlap(page->first, range);
    }
    free_.remove(from, range.size);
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

  void settle() override {
    for (auto& [timeline, vacated] : vacated_) {
      while (!vacated.empty() && timeline->has_finished(vacated.front().first)) {
        std::byte* const page = vacated.front().second;
        pages_->unmap(page, page_size_);
        free_.add({page, page_size_});
        vacated.pop_front();
      }
    }
    std::erase_if(vacated_, [](const auto& entry) { return entry.second.empty(); });
  }

  void trim() override {
    while (!idle_.empty()) {
      Range run{*idle_.begin(), 0};
      do {
        used_.erase(run.end());
        idle_.erase(run.end());
        run.size += page_size_;
      } while (idle_.contains(run.end()) && joins_at(run.end()));
      pages_->unmap(run.address, run.size);
      note_unreserved(run);
    }
    unreserve_empty_segments();
  }

  std::size_t idle() const override { return idle_.size() * page_size_; }
  bool moves_pages() const override { return true; }
  std::size_t granule() const override { return page_size_; }

  std::vector<Range> reservations() const override {
    std::vector<Range> runs;
    for (const auto& [page, used] : used_) {
      if (runs.empty() || runs.back().end() != page || !joins_at(page)) runs.push_back({page, 0});
      runs.back().size += page_size_;
    }
    return runs;
  }

 private:
  /// The free range that lacks the fewest pages, of those that idle pages and `room` can back.
  Range cheapest(const Request& request, std::size_t room) const {
    Range best;
    std::size_t fewest = 0;
    for (const Range from : candidates(request, fits_compared)) {
      const Range span = pages_of(front(from, request));
      std::size_t lacking = span.size / page_size_, donors = idle_.size();
      for (auto page = used_.lower_bound(span.address);
           page != used_.end() && page->first < span.end(); ++page) {
        --lacking;
        if (page->second == 0) --donors;  // It is idle, but needed where it is.
      }
      if (lacking == 0) return from;
      if (lacking <= donors + room && (!best || lacking < fewest)) {
        best = from;
        fewest = lacking;
      }
    }
    return best;
  }

  Range add_segment(std::size_t bytes) {
    unreserve_empty_segments();
    // Plenty of room to grow into, unless address space is limited.
    for (std::size_t wanted = std::max(segment_headroom * (bytes + reserved()), smallest_segment);;
         wanted /= 2) {
      const std::size_t size = round_up(std::max(wanted, bytes), page_size_);
      if (std::byte* address = pages_->reserve(size)) {
        segments_.emplace(address, size);
        free_.add_segment({address, size});
        return {address, size};
      }
      if (wanted <= bytes) return {};
    }
  }

  /// Where the pages that a span lacks come from.
  struct Supply {
    std::vector<Pages::Move> idle;
    std::vector<Pages::Move> offered;
    std::vector<Range> mapped;  // All of them: the ends of the moves, and new pages.
  };

  /// Maps the rest of `span`. False, and nothing changed, if it can't.
  bool back_with_pages(Range span, Offer* offer) {
    Supply supply;
    const auto undo = [&] {
      for (const Range run : supply.mapped) pages_->unmap(run.address, run.size);
      return false;
    };
    try {
      if (!begin_supply(span, offer, supply)) return undo();
      if (!supply.offered.empty()) pages_->finish_moves(supply.offered, offer->stream);
    } catch (...) {
      undo();
      throw;
    }
    if (!supply.idle.empty()) pages_->finish_moves(supply.idle, Stream());
    for (const auto [from, to] : supply.idle) {
      pages_->unmap(from, page_size_);
      idle_.erase(from);
      forget(from);
    }
    for (const auto [from, to] : supply.offered) {
      Timeline& timeline = timeline_of(offer->stream);
      vacated_[timeline.shared_from_this()].emplace_back(timeline.now(), from);
      forget(from);
      ++offer->taken;
    }
    for (const Range run : supply.mapped) {
      for (std::byte* page = run.address; page < run.end(); page += page_size_)
        used_.emplace(page, 0);
      note_reserved(run);
    }
    return true;
  }

  bool begin_supply(Range span, const Offer* offer, Supply& supply) {
    auto donor = idle_.rbegin();
    for (Range gap{span.address, page_size_}; gap.address < span.end();
         gap = {gap.end(), page_size_}) {
      const auto next = used_.lower_bound(gap.address);
      if (next != used_.end() && next->first == gap.address) continue;
      while (donor != idle_.rend() && *donor >= span.address && *donor < span.end()) ++donor;
      bool mapped = false;
      if (donor != idle_.rend()) {
        supply.idle.push_back({*donor, gap.address});
        ++donor;
        mapped = pages_->begin_move(supply.idle.back());
      } else if (offer != nullptr && supply.offered.size() < offer->pages.size()) {
        std::byte* const from = offer->pages[supply.offered.size()];
        supply.offered.push_back({from, gap.address});
        mapped = pages_->begin_move(supply.offered.back());
      } else {
        gap.size =
            (next == used_.end() ? span.end() : std::min(span.end(), next->first)) - gap.address;
        mapped = pages_->map(gap.address, gap.size);
      }
      if (!mapped) return false;
      supply.mapped.push_back(gap);
    }
    return true;
  }

  /// Stops counting the old address of a page that has moved.
  void forget(std::byte* page) {
    used_.erase(page);
    note_unreserved({page, page_size_});
    moved_ += page_size_;
  }

  void unreserve_empty_segments() {
    for (const Range segment : free_.free_segments()) {
      const auto page = used_.lower_bound(segment.address);
      if (page != used_.end() && page->first < segment.end()) continue;
      free_.remove_segment(segment);
      segments_.erase(segment.address);
      pages_->unreserve(segment.address, segment.size);
    }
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
  std::map<std::byte*, std::size_t> segments_;
  std::map<std::byte*, std::size_t> used_;  // Of each mapped page: the bytes that are given out.
  std::set<std::byte*> idle_;               // The mapped pages with none.
  // The old addresses of pages that move in stream order, with the position that frees each.
  std::map<std::shared_ptr<Timeline>, std::deque<std::pair<std::uint64_t, std::byte*>>> vacated_;
};

}  // namespace

std::unique_ptr<DevicePool> make_paged_pool(std::unique_ptr<Pages> pages, std::size_t limit) {
  return std::make_unique<PagedPool>(std::move(pages), limit);
}

}  // namespace transduct::detail
