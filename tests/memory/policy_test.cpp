// Each rule of the policy, on simulated host streams and on simulated CUDA streams.
#include "expect_error.hpp"
#include "memory/blocks_by_address.hpp"
#include "memory/checker.hpp"

using namespace simulation;

namespace {

constexpr std::size_t page = Checker::page, a = 0, b = 1, c = 2;

struct Policy : testing::TestWithParam<bool> {
  Checker on{{.opaque = GetParam()}};

  AllocatorStats stats() { return on.allocator().stats(); }

  StreamStats stats_of(std::size_t slot) {
    const auto all = on.allocator().stream_stats();
    return *std::ranges::find(all, on.stream(slot).id(), &StreamStats::stream);
  }

  /// A block of `a` that `b` has borrowed.
  std::byte* lend(std::size_t bytes) {
    std::byte* const address = on.allocate(a, bytes);
    on.share(0, b);
    on.release(0, a);
    on.wait(b, on.record(a));
    on.release(0, b);
    return address;
  }
};

INSTANTIATE_TEST_SUITE_P(HostAndCuda, Policy, testing::Bool());

}  // namespace

TEST_P(Policy, BirthStreamReusesAtOnceByBestFitWithSplitAndMerge) {
  std::byte* const first = on.allocate(a, 8 * page);
  on.release(0, a);
  for (const std::size_t pages : {3, 1, 2, 2}) on.allocate(a, pages * page);
  on.release(2, a);
  on.release(0, a);
  EXPECT_EQ(on.allocate(a, 2 * page), first + 4 * page);
  while (!on.live.empty()) on.release(0, a);
  EXPECT_EQ(on.allocate(a, 8 * page), first);
  EXPECT_EQ(stats().peak_reserved, 8 * page);
  EXPECT_EQ(stats_of(a).birth_recycles, 6U);
}

TEST_P(Policy, BorrowedBlockIsReusedWhichRenewsItsStampAndThenGoesHome) {
  std::byte* const address = lend(page);
  EXPECT_EQ(stats_of(a).local_recycles, 1U);
  EXPECT_EQ(stats_of(b).borrow_recycles, 1U);
  const auto before_reuse = on.record(b);
  EXPECT_EQ(on.allocate(b, page), address);
  on.release(0, b);
  on.wait(a, before_reuse);
  EXPECT_EQ(stats_of(b).borrowed, page);
  on.wait(a, on.record(b));
  EXPECT_EQ(stats_of(b).borrowed, 0U);
  EXPECT_EQ(stats_of(a).cached, page);
  EXPECT_EQ(stats().homecomings, 1U);
}

TEST_P(Policy, LocalReleaseTravelsWithEventsThroughAThirdStream) {
  std::byte* const address = on.allocate(a, page);
  on.share(0, b);
  on.release(0, b);
  on.release(0, a);
  EXPECT_EQ(stats().local_recycles, 2U);
  EXPECT_EQ(stats().pending, page);
  on.wait(c, on.record(b));
  on.wait(a, on.record(c));
  EXPECT_EQ(on.allocate(a, page), address);
}

TEST_P(Policy, OwnPoolComesBeforeBorrowedBlocksAndThoseBeforeOtherStreams) {
  std::byte* const borrowed = lend(page);
  std::byte* const own = on.allocate(b, 2 * page);
  std::byte* const others = on.allocate(c, 2 * page);
  on.release(1, c);
  on.release(0, b);
  on.wait(b, on.record(c));
  for (std::byte* expected : {own, own + page, borrowed, others}) {
    EXPECT_EQ(on.allocate(b, page), expected);
  }
}

TEST_P(Policy, ShareWaitsOnlyIfItMust) {
  on.allocate(a, page);
  on.release(0, a);
  on.allocate(a, page);
  on.wait(b, on.record(a));
  for (const auto& [slot, operations] : {std::pair(b, 1U), std::pair(c, 1U), std::pair(c, 1U)}) {
    on.allocator().share(on.live[0].block, on.stream(slot));
    on.live[0].holders.push_back(slot);
    EXPECT_EQ(on.machine.end_of(slot).count, operations);
  }
}

TEST_P(Policy, IdleStreamsStrandNothing) {
  for (int i = 0; i < 50; ++i) {
    on.replace_stream(a);
    on.allocate(a, 100 * page);
    on.release(0, a);
    on.finish(a);
  }
  EXPECT_EQ(stats().peak_reserved, 100 * page);
  EXPECT_EQ(stats().allocations, 50U);
  EXPECT_EQ(on.allocator().stream_stats().size(), 1U);
}

TEST_P(Policy, GrowingRequestsStrandNothingWhileTheStreamIsBusy) {
  for (std::size_t pages = 100; pages <= 200; pages += 10) {
    on.allocate(a, pages * page);
    on.allocate(a, page);  // It stays, and keeps the large block from growing in place.
    on.release(on.live.size() - 2, a);
  }
  EXPECT_LE(stats().peak_reserved, stats().peak_allocated * 11 / 10);
  EXPECT_EQ(on.pages().in_use() * page, stats().reserved);
  EXPECT_EQ(on.machine.host_waits, 0U);
}

TEST_P(Policy, PagesMoveInRuns) {
  for (const bool busy : {false, true}) {
    Checker fresh({.opaque = GetParam()});
    fresh.allocate(a, 100 * page);
    fresh.allocate(a, page);  // It keeps the first block from growing in place.
    fresh.release(0, a);
    if (!busy) fresh.machine.run_all();
    const std::size_t before = fresh.pages().blocking_calls;
    fresh.allocate(a, 150 * page);
    fresh.machine.run_all();
    EXPECT_EQ(fresh.allocator().stats().moved, 100 * page);
    EXPECT_EQ(fresh.pages().blocking_calls - before, 3U);  // Move, map the rest, and unmap.
  }
}

TEST_P(Policy, FullDeviceWaitsForPendingReleasesAndThenFails) {
  on.pages().capacity = 10;
  lend(8 * page);
  on.machine.runs_when_polled = true;
  on.allocate(c, 6 * page);
  EXPECT_TRUE(fails_with(ErrorCode::out_of_memory, {"24576 bytes requested", "24576 allocated"},
                         [&] { on.allocate(c, 6 * page); }));
  on.allocate(c, 4 * page);
  EXPECT_EQ(stats().failures, 1U);
}

TEST_P(Policy, DetachedBlockOutlivesItsStreamAndReturnsToTheDevicePool) {
  std::byte* const address = on.allocate(a, page);
  on.detach(0, a);
  on.replace_stream(a);
  on.share(0, b);
  on.release(0, Checker::host);
  on.release(0, b);
  EXPECT_EQ(stats().pending, page);
  on.machine.run_all();
  EXPECT_EQ(on.allocate(Checker::host, page, true), address);
}

TEST_P(Policy, HookKeepsARecordedBlockWithoutAddingAWait) {
  detail::BlocksByAddress book;
  void* const address = book.allocate(on.allocator(), page, on.stream(a));
  on.machine.enqueue(a);
  book.use_on(address, on.stream(b));
  book.use_on(address, on.stream(b));
  EXPECT_EQ(on.machine.end_of(b).count, 0U);
  on.machine.enqueue(b);
  book.release(address);
  EXPECT_NE(book.allocate(on.allocator(), page, on.stream(a)), address);
  on.finish(b);
  EXPECT_EQ(book.allocate(on.allocator(), page, on.stream(a)), address);
  EXPECT_FALSE(book.device_of(&book));
}

TEST(WrappedStream, WrappersOfOneHandleAreOneStreamAndCostNothingUntilUsed) {
  Checker on({.opaque = true});
  EXPECT_EQ(detail::StreamState::of(on.stream(a))->timeline_if_made(), nullptr);
  std::byte* const address = on.allocate(a, page);
  on.wrap_again(a);
  on.release(0, a);
  EXPECT_EQ(on.machine.handle(a).id(), on.stream(a).id());
  EXPECT_EQ(on.allocate(a, page), address);
}

TEST(WrappedStream, IsRefusedInGraphCapture) {
  Checker on({.opaque = true});
  on.allocate(a, page);
  on.machine.capturing = true;
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, {"captured"}, [&] { on.allocate(a, page); }));
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, {"captured"}, [&] { on.share(0, b); }));
  on.release(0, a);
  on.machine.capturing = false;
}
