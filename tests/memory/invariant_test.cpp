// The invariant, on random and on all short programs, against the checker's own happens-before.
#include <gtest/gtest.h>

#include <deque>
#include <optional>

#include "memory/checker.hpp"
#include "transduct/error.hpp"

using namespace simulation;

namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || defined(TRANSDUCT_UNDER_QEMU)
constexpr bool slow_build = true;
#else
constexpr bool slow_build = false;
#endif

class RandomProgram {
 public:
  RandomProgram(const Scenario& scenario, unsigned seed)
      : scenario_(scenario), checker_(scenario), random_(seed) {}

  AllocatorStats run(int operations) {
    for (int i = 0; i < operations; ++i) step();
    const AllocatorStats stats = checker_.allocator().stats();
    EXPECT_EQ(stats.allocated, checker_.allocated);
    EXPECT_EQ(stats.peak_allocated, checker_.peak_allocated);
    EXPECT_LE(stats.peak_reserved, scenario_.limit);
    if (scenario_.limit == SIZE_MAX) {
      EXPECT_EQ(stats.waits + stats.failures, 0U);
    }

    // All memory can be given back.
    while (!checker_.live.empty()) checker_.release(0, checker_.live[0].holders[0]);
    checker_.machine.run_all();
    checker_.allocator().trim();
    EXPECT_EQ(checker_.allocator().stats().reserved, 0U);
    EXPECT_EQ(checker_.undeleted, 0U);
    if (!scenario_.upstream) {
      EXPECT_TRUE(checker_.pages().mapped.empty());
      EXPECT_EQ(checker_.pages().addresses_held, 0U);
    }
    return stats;
  }

 private:
  std::size_t below(std::size_t count) { return random_() % count; }

  /// Some streams are much busier than the rest, so that long chains of waits form.
  std::size_t any_slot() {
    return below(below(2) ? scenario_.streams : std::min(scenario_.streams, 4UL));
  }

  void step() {
    const std::size_t choice = below(100), slot = any_slot();
    if (choice < 22) return allocate(slot);
    if (choice < 66) return with_block(slot);
    if (choice < 74) {
      events_.push_back(checker_.record(slot));
      if (events_.size() > 8) events_.pop_front();
    } else if (choice < 86) {
      if (!events_.empty()) checker_.wait(slot, events_[below(events_.size())]);
    } else if (choice < 96) {
      for (std::size_t steps = below(12); steps > 0; --steps) checker_.machine.step();
    } else if (choice < 97) {
      checker_.stream(slot).synchronize();
    } else if (choice < 98) {
      if (!events_.empty()) events_[below(events_.size())].event.synchronize();
    } else if (choice < 99) {
      if (below(4) == 0) checker_.allocator().trim();
    } else if (scenario_.opaque && below(2)) {
      if (!holds(slot)) checker_.wrap_again(slot);
    } else if (!holds(slot)) {
      checker_.replace_stream(slot);
    }
  }

  bool holds(std::size_t slot) {
    return std::ranges::any_of(
        checker_.live, [&](auto& block) { return std::ranges::count(block.holders, slot); });
  }

  void allocate(std::size_t slot) {
    if (checker_.live.size() >= 12) return with_block(slot);
    const std::size_t kind = below(20), bytes = below(std::size_t{128} << below(9));
    if (kind == 0) return checker_.adopt(slot);
    const std::size_t waits = checker_.machine.host_waits;
    checker_.machine.runs_when_polled = scenario_.limit != SIZE_MAX;
    try {
      checker_.allocate(kind <= 2 ? Checker::host : slot, bytes, kind == 1);
    } catch (const Error& error) {
      ASSERT_EQ(error.code(), ErrorCode::out_of_memory) << error.what();
      // Each live block can keep two pages partly unused, and so can the new one.
      const std::size_t unusable = 2 * Checker::page * (checker_.live.size() + 1);
      ASSERT_TRUE(scenario_.upstream || checker_.allocated + bytes + unusable > scenario_.limit)
          << error.what();
    }
    checker_.machine.runs_when_polled = false;
    ASSERT_EQ(checker_.machine.host_waits, waits);
  }

  void with_block(std::size_t slot) {
    if (checker_.live.empty()) return;
    const std::size_t index = below(checker_.live.size()), choice = below(20);
    const auto& holders = checker_.live[index].holders;
    const std::size_t holder = holders[below(holders.size())];
    if (choice < 4) return checker_.share(index, below(20) == 0 ? Checker::host : slot);
    if (choice < 5) return checker_.detach(index, holder);
    if (choice < 8 && holder != Checker::host) return checker_.use(index, holder);
    checker_.release(index, holder);
  }

  Scenario scenario_;
  Checker checker_;
  std::deque<Checker::Recorded> events_;
  std::mt19937 random_;
};

/// Runs every program of `length` steps on three streams, after a block has been allocated and used
/// on stream 0. Each ends with a request on every stream, for all that it may be given.
class ShortPrograms {
 public:
  explicit ShortPrograms(const Scenario& scenario) : scenario_(scenario) {}

  std::size_t programs = 0, violations = 0;

  void run(std::size_t length) {
    if (!execute()) return;
    for (int step = 0; program_.size() < length && step < step_count; ++step) {
      program_.push_back(step);
      run(length);
      program_.pop_back();
    }
  }

 private:
  enum Kind { allocate, share, release, record, finish, wait_for_next, wait_for_other, kind_count };
  static constexpr int step_count = 3 * kind_count;

  /// False if the program's last step is impossible or changes nothing.
  bool execute() {
    if (!possible()) return false;
    ++programs;
    try {
      Checker checker(scenario_);
      std::optional<Checker::Recorded> events[3];
      checker.allocate(0, Checker::page);
      for (const int step : program_) {
        const std::size_t slot = step % 3, newest = checker.live.size() - 1;
        const int kind = step / 3;
        if (kind == allocate) checker.allocate(slot, Checker::page);
        if (kind == share) checker.share(newest, slot);
        if (kind == release) checker.release(newest, slot);
        if (kind == record) events[slot] = checker.record(slot);
        if (kind == finish) checker.finish(slot);
        if (kind >= wait_for_next) {
          if (const auto& event = events[sender(step)]) checker.wait(slot, *event);
        }
      }
      for (const std::size_t slot : {2, 1, 0}) checker.allocate(slot, Checker::page);
    } catch (const Violation&) {
      ++violations;
    }
    return true;
  }

  static int sender(int step) { return (step + 1 + step / 3 - wait_for_next) % 3; }

  /// There is one live block at a time, a stream has one reference, and a wait needs an event.
  bool possible() const {
    unsigned holders = 1, recorded = 0, busy = 1;
    for (const int step : program_) {
      const unsigned stream = 1U << step % 3;
      const int kind = step / 3;
      if (kind == allocate && holders != 0) return false;
      if (kind == share && (holders == 0 || (holders & stream) != 0)) return false;
      if (kind == release && (holders & stream) == 0) return false;
      if (kind == finish && (busy & stream) == 0) return false;
      if (kind >= wait_for_next && (recorded & 1U << sender(step)) == 0) return false;
      if (kind <= release) holders ^= stream;
      if (kind == record) recorded |= stream;
      if (kind == finish) busy ^= stream;
      if (kind <= share || kind >= wait_for_next) busy |= stream;
    }
    return true;
  }

  Scenario scenario_;
  std::vector<int> program_;
};

}  // namespace

TEST(Invariant, HoldsInRandomPrograms) {
  AllocatorStats seen;
  unsigned seed = 0;
  // 100 programs of 10,000 operations.
  for (const std::size_t streams : {2, 3, 5, 20, 100}) {
    for (int variant = 0; variant < 20; ++variant) {
      const Scenario scenario{.opaque = variant % 2 == 1,
                              .streams = streams,
                              .limit = variant % 4 >= 2 ? 20 * Checker::page : SIZE_MAX,
                              .upstream = variant >= 16};
      SCOPED_TRACE(testing::Message() << "seed " << ++seed);
      const AllocatorStats stats = RandomProgram(scenario, seed).run(slow_build ? 300 : 10'000);
      for (const auto field : {&AllocatorStats::birth_recycles, &AllocatorStats::borrow_recycles,
                               &AllocatorStats::local_recycles, &AllocatorStats::homecomings,
                               &AllocatorStats::moved, &AllocatorStats::waits}) {
        seen.*field += stats.*field;
      }
    }
  }
  // The programs reach every path.
  EXPECT_GT(std::min({seen.birth_recycles, seen.borrow_recycles, seen.local_recycles,
                      seen.homecomings, seen.moved, seen.waits}),
            slow_build ? 0U : 200U);
}

TEST(Invariant, HoldsInEveryShortProgram) {
  for (const bool opaque : {false, true}) {
    ShortPrograms all({.opaque = opaque});
    all.run(slow_build ? 3 : 5);
    EXPECT_GT(all.programs, slow_build ? 400U : 40'000U);
    EXPECT_EQ(all.violations, 0U);
  }
}

TEST(Invariant, CheckerCatchesAnEventWithThePresentClock) {
  for (const bool opaque : {false, true}) {
    const auto program = [&](bool present_clock) {
      Checker checker({.opaque = opaque, .present_clock = present_clock});
      const auto early = checker.record(1);
      checker.allocate(0, Checker::page);
      checker.release(0, 0);
      checker.wait(1, checker.record(0));
      checker.wait(2, early);  // Stream 1 knows of the release now, but did not when it recorded.
      checker.allocate(2, Checker::page);
    };
    EXPECT_NO_THROW(program(false));
    EXPECT_THROW(program(true), Violation);
    // Whether one random program meets the fault depends on where its blocks happen to lie.
    const auto random_programs = [&] {
      for (unsigned seed = 1; seed <= 10; ++seed) {
        RandomProgram({.opaque = opaque, .present_clock = true}, seed).run(10'000);
      }
    };
    EXPECT_THROW(random_programs(), Violation);
  }
}
