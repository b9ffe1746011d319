// A simulated back end: streams that run only when told to, and pages with no memory behind them.
// It knows what is ordered by walking the graph of waits, and uses none of the library's clocks.
#pragma once

#include <map>
#include <random>
#include <set>
#include <stdexcept>
#include <vector>

#include "memory/policy.hpp"

namespace simulation {

using namespace transduct;

/// The first `count` operations of a stream.
struct Point {
  std::size_t stream = 0;
  std::size_t count = 0;
};

/// The streams of one device.
class Machine {
 public:
  /// With `opaque`, streams are like CUDA's: the library sees none of their work, and can only
  /// record and query events. Otherwise they are like the host's, and count their work.
  explicit Machine(bool opaque) : opaque(opaque) {}

  const bool opaque;
  /// Whether work gets done while the library polls, as it must at the limit.
  bool runs_when_polled = false;
  bool capturing = false;
  std::size_t host_waits = 0;

  std::size_t add_stream() {
    lanes_.emplace_back();
    if (!opaque) lanes_.back().timeline = std::make_shared<CountingTimeline>(*this, last());
    return last();
  }

  /// A handle on a stream. An opaque one can have several, like a wrapped CUDA stream.
  Stream handle(std::size_t stream) {
    return detail::StreamState::make_stream(std::make_shared<SimulatedQueue>(*this, stream));
  }

  Point end_of(std::size_t stream) const { return {stream, lanes_[stream].waits.size()}; }
  bool complete(Point point) const { return point.count <= lanes_[point.stream].executed; }

  /// Queues an operation that first waits for `awaited`.
  Point enqueue(std::size_t stream, Point awaited = {}) {
    lanes_[stream].waits.push_back(awaited);
    busy_.insert(stream);
    if (!opaque) lanes_[stream].timeline->advance();
    return end_of(stream);
  }

  /// Runs up to `point`, and whatever that waits for, but nothing else.
  void run(Point point) {
    while (!complete(point)) {
      Lane& lane = lanes_[point.stream];
      run(lane.waits[lane.executed]);
      ++lane.executed;
      if (lane.executed == lane.waits.size()) busy_.erase(point.stream);
      if (!opaque) lane.timeline->finish(lane.executed);
    }
  }

  /// Runs one operation of some busy stream.
  void step() {
    if (busy_.empty()) return;
    const std::size_t stream =
        *std::next(busy_.begin(), static_cast<long>(random_() % busy_.size()));
    run({stream, lanes_[stream].executed + 1});
  }

  void run_all() {
    while (!busy_.empty()) run(end_of(*busy_.begin()));
  }

  /// Whether `earlier` is complete, or a chain of waits puts it before the next work of `stream`.
  bool happens_before(Point earlier, std::size_t stream) const {
    if (complete(earlier)) return true;
    std::map<std::size_t, std::size_t> reached;
    for (std::vector<Point> open{end_of(stream)}; !open.empty();) {
      const Point point = open.back();
      open.pop_back();
      if (point.stream == earlier.stream && point.count >= earlier.count) return true;
      const Lane& lane = lanes_[point.stream];
      std::size_t& seen = reached.try_emplace(point.stream, lane.executed).first->second;
      for (; seen < point.count; ++seen) {
        if (!complete(lane.waits[seen])) open.push_back(lane.waits[seen]);
      }
    }
    return false;
  }

  /// The event that was recorded last, for tests that build a faulty wait.
  std::shared_ptr<detail::Marker> last_marker;

 private:
  struct SimulatedMarker final : detail::Marker {
    Machine& machine;
    Point point;

    SimulatedMarker(Machine& machine, Point point) : machine(machine), point(point) {}
    bool done() const override {
      machine.polled();
      return machine.complete(point);
    }
    void synchronize() const override {
      ++machine.host_waits;
      machine.run(point);
    }
  };

  struct CountingTimeline final : detail::Timeline {
    Machine& machine;
    std::size_t stream;

    CountingTimeline(Machine& machine, std::size_t stream) : machine(machine), stream(stream) {}
    using Timeline::advance;
    std::shared_ptr<detail::Marker> marker_at(std::uint64_t position) override {
      return std::make_shared<SimulatedMarker>(machine, Point{stream, position});
    }
    detail::Progress ask(std::uint64_t) noexcept override {  // NOLINT(bugprone-exception-escape)
      machine.polled();
      return detail::Progress::running;
    }
  };

  struct SimulatedQueue final : detail::Queue {
    Machine& machine;
    std::size_t stream;

    SimulatedQueue(Machine& machine, std::size_t stream) : machine(machine), stream(stream) {}
    Device device() const override { return machine.opaque ? Device::cuda() : Device::cpu(); }
    void launch(std::function<void()>) override { throw std::logic_error("use enqueue"); }
    std::shared_ptr<detail::Marker> record() override {
      machine.last_marker = std::make_shared<SimulatedMarker>(machine, machine.end_of(stream));
      return machine.last_marker;
    }
    void wait(const std::shared_ptr<detail::Marker>& marker) override {
      machine.enqueue(stream, static_cast<const SimulatedMarker&>(*marker).point);
    }
    void synchronize() override { record()->synchronize(); }
    std::shared_ptr<detail::Timeline> exact_timeline() override {
      return machine.lanes_[stream].timeline;
    }
    bool idle() const override { return machine.complete(machine.end_of(stream)); }
    std::optional<std::uint64_t> identity() const override {
      return machine.serial_ << 32 | stream;
    }
    const char* untracked() const override {
      return machine.capturing ? "is being captured" : nullptr;
    }
  };

  struct Lane {
    std::vector<Point> waits;  // Of each operation.
    std::size_t executed = 0;
    std::shared_ptr<CountingTimeline> timeline;
  };

  std::size_t last() const { return lanes_.size() - 1; }
  void polled() {
    if (runs_when_polled && random_() % 16 == 0) step();
  }

  static inline std::uint64_t machines_ = 0;
  const std::uint64_t serial_ = ++machines_;
  std::vector<Lane> lanes_;
  std::set<std::size_t> busy_;
  std::minstd_rand random_;
};

/// Pages at made-up addresses. Reservations abut, which is the harder case.
class SimulatedPages final : public detail::Pages {
 public:
  explicit SimulatedPages(std::size_t page_size) : page_size_(page_size) {}

  /// The most pages that the device has.
  std::size_t capacity = SIZE_MAX;
  bool like_the_host = true;
  std::size_t addresses_held = 0;
  /// The calls that may block on CUDA.
  std::size_t blocking_calls = 0;
  /// For each mapped address, the serial number of the physical page behind it.
  std::map<std::byte*, std::size_t> mapped;
  /// Told of memory that is about to go.
  std::function<void(detail::Range)> on_unmap = [](detail::Range) {};
  /// Told of a page that moves in the order of a stream, as the host's do.
  std::function<void(detail::Range, const Stream&)> on_move = [](detail::Range, const Stream&) {};

  /// The pages of memory that exist.
  std::size_t in_use() const { return addresses_.size(); }

  std::size_t page_size() const override { return page_size_; }
  std::byte* reserve(std::size_t bytes) override {
    addresses_held += bytes;
    return reinterpret_cast<std::byte*>(std::exchange(next_, next_ + bytes));
  }
  void unreserve(std::byte* address, std::size_t bytes) override {
    const auto page = mapped.lower_bound(address);
    if (page != mapped.end() && page->first < address + bytes) throw std::logic_error("in use");
    addresses_held -= bytes;
  }
  bool unreserves_parts() const override { return like_the_host; }

  bool map(std::byte* address, std::size_t bytes) override {
    ++blocking_calls;
    if (in_use() + bytes / page_size_ > capacity) return false;
    for (std::size_t offset = 0; offset < bytes; offset += page_size_)
      place(address + offset, ++made_);
    return true;
  }

  void unmap(std::byte* address, std::size_t bytes) override {
    ++blocking_calls;
    on_unmap({address, bytes});
    for (std::size_t offset = 0; offset < bytes; offset += page_size_) {
      const std::size_t memory = mapped.at(address + offset);
      mapped.erase(address + offset);
      if (--addresses_.at(memory) == 0) addresses_.erase(memory);
    }
  }

  bool begin_moves(std::span<const Move> moves) override {
    ++blocking_calls;
    for (const auto [from, to] : moves) place(to, mapped.at(from));
    return true;
  }

  void finish_moves(std::vector<Move> moves, const Stream& stream) override {
    for (const auto [from, to] : moves) on_move({from, page_size_}, stream);
  }

 private:
  void place(std::byte* page, std::size_t memory) {
    if (!mapped.emplace(page, memory).second) throw std::logic_error("mapped twice");
    ++addresses_[memory];
  }

  std::size_t page_size_;
  std::size_t made_ = 0;
  std::map<std::size_t, int> addresses_;  // How many addresses map each physical page.
  std::uintptr_t next_ = std::uintptr_t{1} << 40;
};

inline std::unique_ptr<Allocator> make_allocator(const Machine& machine,
                                                 std::unique_ptr<detail::DevicePool> memory) {
  return detail::Policy::make_allocator(std::make_unique<detail::Policy>(
      machine.opaque ? Device::cuda() : Device::cpu(), std::move(memory), nullptr));
}

}  // namespace simulation
