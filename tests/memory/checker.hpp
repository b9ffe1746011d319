// Runs programs on the simulated back end. At each use of memory it checks the allocator's
// invariant: every use by an earlier block is complete, or ordered before this one.
#pragma once

#include <algorithm>
#include <string>

#include "memory/simulation.hpp"

namespace simulation {

struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Scenario {
  bool opaque = false;
  std::size_t streams = 3;
  std::size_t limit = SIZE_MAX;
  bool upstream = false;
  /// The fault to plant: a wait takes the sender's present clock instead of the recorded one.
  bool present_clock = false;
};

class Checker {
 public:
  static constexpr std::size_t page = 4096;
  /// In place of a stream's slot: the null stream.
  static constexpr std::size_t host = SIZE_MAX;

  struct Live {
    Block block;
    std::size_t serial = 0;
    std::vector<std::size_t> holders;  ///< A slot for each reference.
    bool adopted = false;
  };

  struct Recorded {
    Event event;
    std::shared_ptr<detail::Marker> marker;
    std::shared_ptr<detail::Timeline> sender;
    std::size_t lane = 0;
  };

  Machine machine;
  std::vector<Live> live;
  std::size_t allocated = 0, peak_allocated = 0, undeleted = 0;

  explicit Checker(const Scenario& scenario) : machine(scenario.opaque), scenario_(scenario) {
    slots_.resize(scenario.streams);
    for (std::size_t slot = 0; slot < scenario.streams; ++slot) replace_stream(slot);
    allocator_ = make_allocator(machine, scenario.upstream ? upstream_pool() : paged_pool());
  }

  ~Checker() {  // NOLINT(bugprone-exception-escape)
    checking_ = false;
    machine.run_all();
    while (!live.empty()) release(0, live[0].holders[0]);
    machine.run_all();
  }

  Allocator& allocator() { return *allocator_; }
  const Stream& stream(std::size_t slot) { return slot == host ? null_ : slots_[slot].stream; }
  SimulatedPages& pages() { return *pages_; }

  /// Drops the slot's stream, whose work may still be queued, for a new one.
  void replace_stream(std::size_t slot) {
    slots_[slot].lane = machine.add_stream();
    slots_[slot].stream = machine.handle(slots_[slot].lane);
  }

  /// Drops the only handle on an opaque stream, and wraps the stream again.
  void wrap_again(std::size_t slot) {
    slots_[slot].stream = {};
    slots_[slot].stream = machine.handle(slots_[slot].lane);
  }

  std::byte* allocate(std::size_t slot, std::size_t bytes, bool direct = false) {
    const Block block =
        direct ? allocator_->allocate_direct(bytes) : allocator_->allocate(bytes, stream(slot));
    const std::vector<Piece> pieces = pieces_of(block, false);
    for (const Live& other : live) {
      for (const Piece& theirs : pieces_of(other.block, other.adopted)) {
        for (const Piece& ours : pieces) check(!ours.overlaps(theirs), "two live blocks overlap");
      }
    }
    allocated += detail::round_up(bytes, 256);
    peak_allocated = std::max(peak_allocated, allocated);
    live.push_back({block, ++serials_, {slot}});
    use(live.size() - 1, slot);
    return static_cast<std::byte*>(block.ptr);
  }

  void adopt(std::size_t slot) {
    auto* const address = reinterpret_cast<std::byte*>(++serials_ * page);
    const auto deleter = [this, address] {
      require_unused({address, page});
      --undeleted;
    };
    ++undeleted;
    live.push_back(
        {allocator_->adopt(address, page, deleter, stream(slot)), serials_, {slot}, true});
    use(live.size() - 1, slot);
  }

  /// Queues work on a live block. The host's work is done at once.
  void use(std::size_t index, std::size_t slot) {
    const Live& block = live[index];
    touch(pieces_of(block.block, block.adopted), block.serial, slot);
  }

  void share(std::size_t index, std::size_t slot) {
    allocator_->share(live[index].block, stream(slot));
    live[index].holders.push_back(slot);
    use(index, slot);
  }

  void release(std::size_t index, std::size_t slot) {
    Live& block = live[index];
    allocator_->release(block.block, stream(slot));
    block.holders.erase(std::ranges::find(block.holders, slot));
    if (!block.holders.empty()) return;
    if (!block.adopted) allocated -= detail::round_up(block.block.nbytes, 256);
    live.erase(live.begin() + static_cast<long>(index));
  }

  /// The host then holds the block, but may touch it only after synchronising.
  void detach(std::size_t index, std::size_t slot) {
    allocator_->detach(live[index].block, stream(slot));
    std::ranges::replace(live[index].holders, slot, host);
  }

  Recorded record(std::size_t slot) {
    Event event = stream(slot).record();
    return {std::move(event), machine.last_marker,
            detail::timeline_of(stream(slot)).shared_from_this(), slots_[slot].lane};
  }

  void wait(std::size_t slot, const Recorded& recorded) {
    stream(slot).wait(recorded.event);
    if (!scenario_.present_clock) return;
    // Only what the sender has since learnt of third streams, which two streams can't expose.
    detail::Clock clock = recorded.sender->cut();
    std::erase_if(clock.stamps, [&](auto& stamp) { return stamp.timeline == recorded.sender; });
    detail::timeline_of(stream(slot)).learn(clock);
  }

  /// Lets a stream finish, without telling the library.
  void finish(std::size_t slot) { machine.run(machine.end_of(slots_[slot].lane)); }

 private:
  struct Slot {
    Stream stream;
    std::size_t lane = 0;
  };

  /// Bytes of one page: its address, and the memory behind it.
  struct Piece {
    detail::Range range;
    std::uintptr_t memory = 0;

    bool overlaps(const Piece& other) const {
      return memory < other.memory + other.range.size && other.memory < memory + range.size;
    }
  };

  struct Use {
    Piece piece;
    std::size_t serial;
    Point point;
  };

  void check(bool condition, const char* fault) const {
    if (checking_ && !condition) throw Violation(fault);
  }

  std::vector<Piece> pieces_of(const Block& block, bool adopted) const {
    const detail::Range range{static_cast<std::byte*>(block.ptr), block.nbytes};
    const auto address = reinterpret_cast<std::uintptr_t>(block.ptr);
    if (adopted) return {{range, address | std::uintptr_t{1} << 60}};
    if (scenario_.upstream) return {{range, address}};
    std::vector<Piece> pieces;
    pieces.reserve(range.size / page + 2);
    for (std::size_t done = 0; done < range.size; done += pieces.back().range.size) {
      const std::size_t offset = (address + done) % page;
      const auto memory = pages_->mapped.find(range.address + done - offset);
      if (memory == pages_->mapped.end()) throw Violation("a live block lacks a page");
      pieces.push_back({{range.address + done, std::min(page - offset, range.size - done)},
                        memory->second * page + offset});
    }
    return pieces;
  }

  void touch(const std::vector<Piece>& pieces, std::size_t serial, std::size_t slot) {
    std::erase_if(uses_, [&](const Use& use) { return machine.complete(use.point); });
    for (const Use& earlier : uses_) {
      if (earlier.serial == serial) continue;
      for (const Piece& piece : pieces) {
        if (!piece.overlaps(earlier.piece)) continue;
        check(slot != host && machine.happens_before(earlier.point, slots_[slot].lane),
              "memory is used before an earlier use of it is ordered or complete");
      }
    }
    if (slot == host) return;
    const Point point = machine.enqueue(slots_[slot].lane);
    for (const Piece& piece : pieces) uses_.push_back({piece, serial, point});
  }

  void require_unused(detail::Range range) const {
    const auto apart = [&](detail::Range other) {
      return !other || other.end() <= range.address || range.end() <= other.address;
    };
    for (const Use& use : uses_) {
      check(apart(use.piece.range) || machine.complete(use.point), "memory in use is given back");
    }
    for (const Live& block : live) {
      check(block.adopted || apart({static_cast<std::byte*>(block.block.ptr), block.block.nbytes}),
            "a live block is given back");
    }
  }

  std::unique_ptr<detail::DevicePool> paged_pool() {
    auto pages = std::make_unique<SimulatedPages>(page);
    pages_ = pages.get();
    pages->like_the_host = !scenario_.opaque;
    pages->on_unmap = [this](detail::Range range) { require_unused(range); };
    pages->on_move = [this](detail::Range range, const Stream& on) {
      const auto slot = std::ranges::find(slots_, on.id(), [](Slot& s) { return s.stream.id(); });
      touch(pieces_of({range.address, range.size}, false), ++serials_,
            on ? slot - slots_.begin() : host);
    };
    return detail::make_paged_pool(std::move(pages), scenario_.limit);
  }

  /// Segments that abut, and that are aligned to only 16 bytes.
  std::unique_ptr<detail::DevicePool> upstream_pool() {
    const auto allocate = [next = std::uintptr_t{1} << 40](std::size_t bytes) mutable {
      return reinterpret_cast<void*>(std::exchange(next, next + bytes + (bytes % 7 == 0 ? 16 : 0)));
    };
    const auto release = [this](void* ptr, std::size_t bytes) {
      require_unused({static_cast<std::byte*>(ptr), bytes});
    };
    return detail::make_upstream_pool({allocate, release}, scenario_.limit);
  }

  const Scenario scenario_;
  bool checking_ = true;
  std::size_t serials_ = 0;
  std::vector<Use> uses_;  // Those that may not be complete.
  const Stream null_;
  std::vector<Slot> slots_;
  SimulatedPages* pages_ = nullptr;
  std::unique_ptr<Allocator> allocator_;
};

}  // namespace simulation
