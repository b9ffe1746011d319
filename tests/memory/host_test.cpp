// The allocator on real memory and real host streams.
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <future>
#include <optional>
#include <random>
#include <thread>

#include "expect_error.hpp"
#include "in_child.hpp"
#include "transduct/buffer.hpp"

using namespace transduct;

namespace {

constexpr std::size_t mib = 1 << 20;

/// Holds a stream up until it is opened or dies.
struct Gate {
  std::promise<void> promise;

  explicit Gate(const Stream& stream) {
    stream.launch([opened = promise.get_future().share()] { opened.wait(); });
  }
  void open() { promise.set_value(); }
};

/// Writes or checks a word in each 256 bytes of the block's ends, and in each 64 KiB between.
bool pattern(const Block& block, std::uint32_t mark, bool write) {
  bool intact = true;
  for (std::size_t at = 0; at + sizeof mark <= block.nbytes;
       at += at < 4096 || at + 70'000 > block.nbytes ? 256 : 65536) {
    auto& word = static_cast<std::uint32_t*>(block.ptr)[at / sizeof mark];
    if (write) word = mark;
    intact &= word == mark;
  }
  return intact;
}

}  // namespace

TEST(HostAllocator, PatternsSurviveThreadsAndStreams) {
  for (const std::size_t limit : {AllocatorOptions().limit, 24 * mib}) {
    std::atomic<int> verified{0};
    Allocator allocator(Device::cpu(), {limit});
    const std::vector<Stream> streams{Stream(Device::cpu()), Stream(Device::cpu()),
                                      Stream(Device::cpu())};
    const auto churn = [&](unsigned seed) {
      std::mt19937 random(seed);
      for (int step = 0; step < 300; ++step) {
        const Stream writer = step % 16 == 0 ? Stream(Device::cpu()) : streams[random() % 3];
        const Stream& reader = streams[random() % 3];
        const Block block =
            allocator.allocate(random() % (std::size_t{512} << random() % 14), writer);
        const std::uint32_t mark = random();
        writer.launch([=] { pattern(block, mark, true); });
        allocator.share(block, reader);
        const bool release_first = random() % 2 == 0;
        if (release_first) allocator.release(block, writer);
        reader.wait(writer.record());
        reader.launch([=, &verified] { verified += pattern(block, mark, false); });
        allocator.release(block, reader);
        if (!release_first) allocator.release(block, writer);
        const Buffer scratch(allocator, random() % 100'000, reader);
        reader.launch([block = Block{scratch.data(), scratch.size()}] { pattern(block, 0, true); });
        if (step % 100 == 99) allocator.trim();
      }
    };
    std::thread other(churn, 1);
    churn(2);
    other.join();
    for (const Stream& stream : streams) stream.synchronize();
    EXPECT_EQ(verified, 600);
    EXPECT_EQ(allocator.stats().allocated, 0U);
    EXPECT_LE(allocator.stats().peak_reserved, limit);
  }
}

TEST(HostAllocator, PagesMoveInStreamOrder) {
  Allocator allocator;
  const Stream stream(Device::cpu());
  Gate gate(stream);
  std::vector<Buffer> fences;
  int verified = 0;
  for (std::uint32_t size = 20; size <= 60; size += 8) {
    const Block block = allocator.allocate(size * mib, stream);
    fences.emplace_back(allocator, 3 * mib, stream);
    // This splits a page into two mappings, which Linux refuses to move as one.
    if (size == 20) madvise(block.ptr, mib, MADV_DONTDUMP);
    stream.launch([=] { pattern(block, size, true); });
    stream.launch([=, &verified] { verified += pattern(block, size, false); });
    allocator.release(block, stream);
  }
  gate.open();
  stream.synchronize();
  const AllocatorStats stats = allocator.stats();
  EXPECT_EQ(verified, 6);
  EXPECT_GT(stats.moved, 0U);
  EXPECT_LE(stats.peak_reserved, stats.peak_allocated * 115 / 100);
}

TEST(HostAllocator, AtTheLimitItWaitsForWhicheverReleaseComesFirst) {
  Allocator allocator(Device::cpu(), {mib});
  const Stream stuck(Device::cpu()), slow(Device::cpu());
  const Gate never(stuck);
  Gate gate(slow);
  for (const Stream* stream : {&stuck, &slow}) Buffer(allocator, mib / 2, *stream).reset();
  const std::jthread opener([&] {
    while (allocator.stats().waits == 0) std::this_thread::yield();
    gate.open();
  });
  EXPECT_NE(Buffer(allocator, mib / 2).data(), nullptr);
}

TEST(HostAllocator, QueuedWorkDoesNotWaitForItselfAtTheLimit) {
  Allocator allocator(Device::cpu(), {mib});
  const Stream stream(Device::cpu());
  Gate gate(stream);
  stream.launch([&] { allocator.allocate(mib); });
  Buffer(allocator, mib, stream).reset();
  gate.open();
  EXPECT_TRUE(fails_with(ErrorCode::out_of_memory, {"limit"}, [&] { stream.synchronize(); }));
}

TEST(HostAllocator, QueuedWorkDoesNotWaitForADroppedStreamThatWaitsForIt) {
  Allocator allocator(Device::cpu(), {mib});
  const Stream stream(Device::cpu());
  Stream dropped(Device::cpu());
  Gate gate(stream);
  stream.launch([&] { allocator.allocate(mib); });
  dropped.wait(stream.record());
  Buffer(allocator, mib, dropped).reset();
  Stream(Device::cpu()).launch([&] { dropped = {}; });  // Queued work drops it without waiting.
  gate.open();
  EXPECT_TRUE(fails_with(ErrorCode::out_of_memory, {"limit"}, [&] { stream.synchronize(); }));
}

TEST(HostAllocator, BadInputLeavesItUsableAndDataIntact) {
  constexpr auto invalid = ErrorCode::invalid_argument, exhausted = ErrorCode::out_of_memory;
  Allocator pool(Device::cpu(), {mib}), other;
  const Stream a(Device::cpu()), b(Device::cpu());
  const Block stale = pool.allocate(1000, a);
  pool.release(stale, a);
  EXPECT_TRUE(fails_with(invalid, {"double release"}, [&] { pool.release(stale, a); }));
  const Block kept = pool.allocate(1000, a);
  ASSERT_EQ(kept.ptr, stale.ptr);
  pattern(kept, 7, true);
  EXPECT_TRUE(fails_with(invalid, {"stale"}, [&] { pool.release(stale, a); }));
  EXPECT_TRUE(fails_with(invalid, {"share", "stale"}, [&] { pool.share(stale, b); }));
  EXPECT_TRUE(fails_with(invalid, {"no reference"}, [&] { pool.release(kept, b); }));
  EXPECT_TRUE(fails_with(invalid, {"detach", "no reference"}, [&] { pool.detach(kept, b); }));
  EXPECT_TRUE(fails_with(invalid, {"foreign"}, [&] { other.release(kept, a); }));
  EXPECT_TRUE(fails_with(invalid, {"foreign"}, [&] { pool.release(Block(), a); }));
  EXPECT_TRUE(fails_with(exhausted, {"2^46"}, [&] { other.allocate(SIZE_MAX, a); }));
  EXPECT_TRUE(fails_with(exhausted, {"1048576 bytes", "1024 allocated", "limit of 1048576"},
                         [&] { pool.allocate(mib, b); }));
  pool.share(kept, b);
  pool.release(kept, b);
  EXPECT_TRUE(fails_with(invalid, {"released already"}, [&] { pool.release(kept, b); }));
  EXPECT_NE(Buffer(pool, mib / 2, b).data(), nullptr);
  EXPECT_TRUE(pattern(kept, 7, false));
  pool.release(kept, a);
  EXPECT_EQ(Buffer(pool, mib, b).size(), mib);
}

TEST(HostAllocator, UpstreamGetsIdleSegmentsBackBeforeItGrows) {
  std::size_t held = 0, peak = 0;
  const Upstream upstream{[&](std::size_t bytes) {
                            peak = std::max(peak, held += bytes);
                            return std::malloc(bytes);
                          },
                          [&](void* ptr, std::size_t bytes) {
                            held -= bytes;
                            std::free(ptr);
                          }};
  {
    Allocator allocator(Device::cpu(), {.upstream = upstream});
    for (std::size_t size = 4 * mib; size <= 8 * mib; size += mib) {
      const Buffer buffer(allocator, size, Stream(Device::cpu()));
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer.data()) % 256, 0U);
      EXPECT_TRUE(pattern({buffer.data(), size}, 1, true));
      EXPECT_EQ(allocator.stats().reserved, held);
    }
  }
  EXPECT_LE(peak, 8 * mib + 256);
  EXPECT_EQ(held, 0U);
}

TEST(HostAllocator, UpstreamMayUseTheAllocatorWhileThreadsShareIt) {
  std::optional<Allocator> allocator;
  std::atomic<std::size_t> held{0};
  std::atomic<bool> destroying{false};
  const Upstream upstream{[&](std::size_t bytes) {
                            allocator->release(allocator->allocate(0));
                            held += bytes;
                            return std::malloc(bytes);
                          },
                          [&](void* ptr, std::size_t bytes) {
                            if (!destroying) allocator->stats();
                            held -= bytes;
                            std::free(ptr);
                          }};
  allocator.emplace(Device::cpu(), AllocatorOptions{.upstream = upstream});
  const auto work = [&](std::uint32_t seed) {
    std::minstd_rand random(seed);
    const Stream stream(Device::cpu());
    for (int step = 0; step < 100; ++step) {
      const Buffer buffer(*allocator, 1 + random() % (3 * mib), stream);
      pattern({buffer.data(), buffer.size()}, seed, true);
      if (step % 4 == 0) allocator->trim();
      EXPECT_TRUE(pattern({buffer.data(), buffer.size()}, seed, false));
    }
  };
  {
    const std::jthread first(work, 1), second(work, 2), third(work, 3);
  }
  EXPECT_EQ(allocator->stats().reserved, held);
  destroying = true;
  allocator.reset();
  EXPECT_EQ(held, 0U);
}

TEST(HostAllocator, DestructionWaitsReportsAndReclaims) {
  const Stream stream(Device::cpu());
  std::vector<std::string> order;
  {
    Allocator allocator(Device::cpu(), {.on_leak = [&](void*, std::size_t bytes) {
                          order.push_back(std::to_string(bytes));
                        }});
    const Block block = allocator.allocate(512, stream);
    allocator.adopt(&order, 512, [&] { order.emplace_back("deleted"); });
    stream.launch([&order, block] {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      pattern(block, 1, true);
      order.emplace_back("worked");
    });
  }
  EXPECT_EQ(order, (std::vector<std::string>{"worked", "512", "512", "deleted"}));
}

TEST(HostAllocator, WithVeryManyBlocksReleasesAreStillCheckedAndMerged) {
  constexpr std::size_t count = 32768, size = 256;
  Allocator allocator(Device::cpu(), {.limit = count * size});
  std::vector<Block> blocks(count);
  for (Block& block : blocks) block = allocator.allocate(size);
  std::shuffle(blocks.begin(), blocks.end(), std::minstd_rand(1));
  for (std::size_t i = 0; i < count; i += 1000) {
    const Block stale = blocks[i];
    allocator.release(stale);
    blocks[i] = allocator.allocate(size);  // The pool is full, so only this one can serve.
    EXPECT_EQ(blocks[i].ptr, stale.ptr);
  }
  for (const Block& block : blocks) allocator.release(block);
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"double release"},
                         [&] { allocator.release(blocks.back()); }));
  EXPECT_EQ(Buffer(allocator, count * size).size(), count * size);
  EXPECT_EQ(allocator.stats().moved, 0U);
}

TEST(HostAllocator, ServesStandardContainers) {
  Allocator allocator(Device::cpu(), {mib});
  MemoryResource resource(allocator);
  {
    const std::pmr::vector<int> numbers(1024, 3, &resource);
    EXPECT_EQ(allocator.stats().allocated, 4096U);
    void* const aligned = resource.allocate(0, 8192);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(aligned) % 8192, 0U);
    resource.deallocate(aligned, 0, 8192);
    EXPECT_THROW(std::pmr::vector<int>(mib, &resource), std::bad_alloc);
  }
  EXPECT_EQ(allocator.stats().allocated, 0U);
}

TEST(HostAllocator, EachBufferIsOneReference) {
  Allocator allocator;
  Buffer first(allocator, 256, Stream(Device::cpu()));
  Buffer second = first.share(Stream(Device::cpu()));
  EXPECT_EQ(second.data(), first.data());
  first.reset();
  EXPECT_EQ(allocator.stats().allocated, 256U);
  second = std::move(first);
  EXPECT_EQ(allocator.stats().allocated, 0U);
}

TEST(HostAllocator, WorksAfterAForkDuringOtherThreadsCalls) {
  if (!can_fork_with_threads) GTEST_SKIP();
  const Buffer kept(default_allocator(), mib);
  pattern({kept.data(), mib}, 5, true);
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      Buffer(default_allocator(), 3 * mib).reset();
      default_allocator().trim();
    }
  });
  for (int i = 0; i < 10; ++i) {
    EXPECT_TRUE(holds_in_child([&] {
      const Buffer fresh(default_allocator(), 4 * mib);
      return pattern({fresh.data(), 4 * mib}, 6, true) && pattern({kept.data(), mib}, 5, false);
    }));
  }
}
