// L1 over the user's upstream.
#include "memory/device_pool.hpp"

namespace transduct::detail {
namespace {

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
      trim();
      grow(request.bytes);
      fits = candidates(request, 1);
    }
    if (fits.empty()) return {};
    const Range range = front(fits[0], request);
    free_.remove(fits[0], range.size);
    return range;
  }

  void give(Range range) override { free_.add(range); }

  void trim() override {
    for (const Range segment : free_.free_segments()) {
      const Range held = segments_.extract(segment.address).mapped();
      free_.remove_segment(segment);
      note_unreserved(held);
      upstream_.release(held.address, held.size);
    }
  }

  std::size_t granule() const override { return granule_; }

  std::vector<Range> reservations() const override {
    std::vector<Range> all;
    all.reserve(segments_.size());
    for (const auto& [aligned, held] : segments_) all.push_back(held);
    return all;
  }

 private:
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
    if (size > limit() - reserved()) return false;
    const Range held{static_cast<std::byte*>(upstream_.allocate(size)), size};
    if (held.address == nullptr) return false;
    const std::size_t head = padding(held.address, block_alignment);
    const Range aligned{held.address + head, (size - head) / block_alignment * block_alignment};
    if (head > 0) slack_ = block_alignment;
    if (aligned.size < bytes) {
      upstream_.release(held.address, size);
      return false;
    }
    segments_.emplace(aligned.address, held);
    free_.add_segment(aligned);
    note_reserved(held);
    return true;
  }

  const Upstream upstream_;
  const std::size_t granule_;
  std::size_t slack_ = 0;  // Extra bytes to ask of an upstream that has aligned less than we do.
  std::map<std::byte*, Range> segments_;  // What the upstream gave, by its first aligned address.
};

}  // namespace

std::unique_ptr<DevicePool> make_upstream_pool(Upstream upstream, std::size_t limit) {
  return std::make_unique<UpstreamPool>(std::move(upstream), limit);
}

}  // namespace transduct::detail
