// The host allocator's speed, beside mimalloc and glibc in the same run. Each line of the output
// is a name and its samples, separated by tabs. allocator.py makes the tables from them.
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "transduct/allocator.hpp"

using namespace transduct;

namespace {

int rounds = 9;
std::size_t least_steps = 200'000, large_bytes = 485'000'000;

template <class Work>
double seconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

struct Samples {
  std::vector<double> values;

  void print(const std::string& name) const {
    std::printf("%s", name.c_str());
    for (const double value : values) std::printf("\t%g", value);
    std::puts("");
  }
};

struct Ours {
  using Handle = Block;
  Allocator& allocator;
  Stream stream{Device::cpu()};

  Block allocate(std::size_t bytes) { return allocator.allocate(bytes, stream); }
  void release(const Block& block) { allocator.release(block, stream); }
};

struct Malloc {
  using Handle = void*;
  void* (*allocate)(std::size_t);
  void (*release)(void*);
};

/// Keeps `live` blocks, and replaces a random one by one of a random size from 512 B to 4 MiB.
template <class Source>
class Churn {
 public:
  Churn(Source source, std::size_t live, bool uniform, unsigned seed = 1)
      : source_(std::move(source)), steps_(std::max(least_steps, 2 * live)) {
    std::mt19937 random(seed);
    const auto size = [&] {
      const double x = std::uniform_real_distribution()(random);
      return static_cast<std::uint32_t>(uniform ? 512 + x * ((4 << 20) - 512)
                                                : std::exp2(9 + 13 * x));
    };
    while (blocks_.size() < live) blocks_.push_back(source_.allocate(size()));
    for (auto& step : steps_) step = {random() % live, size()};
    run();
  }
  ~Churn() {
    for (const auto& block : blocks_) source_.release(block);
  }

  /// Nanoseconds for a release and an allocation. A caller who has just used a block has its handle
  /// in the cache. `prefetches` makes that so, and leaves only the allocator's own cache misses.
  double run(bool prefetches = false) {
    const double time = seconds([&] {
      for (std::size_t step = 0; step < steps_.size(); ++step) {
        if (prefetches && step + 2 < steps_.size()) {
          const auto* handle = reinterpret_cast<const char*>(&blocks_[steps_[step + 2].first]);
          __builtin_prefetch(handle);
          __builtin_prefetch(handle + sizeof blocks_[0] - 1);
        }
        const auto [slot, bytes] = steps_[step];
        source_.release(blocks_[slot]);
        blocks_[slot] = source_.allocate(bytes);
      }
    });
    return 1e9 * time / static_cast<double>(steps_.size());
  }

 private:
  Source source_;
  std::vector<std::pair<std::uint32_t, std::uint32_t>> steps_;
  std::vector<typename Source::Handle> blocks_;
};

void warm_pool(Malloc mimalloc, bool uniform) {
  Allocator allocator;
  Churn ours(Ours{allocator}, 256, uniform);
  Churn mi(mimalloc, 256, uniform), glibc(Malloc{std::malloc, std::free}, 256, uniform);
  Samples our_times, mi_times, glibc_times;
  for (int round = 0; round < rounds; ++round) {
    our_times.values.push_back(ours.run());
    mi_times.values.push_back(mi.run());
    glibc_times.values.push_back(glibc.run());
  }
  const std::string sizes = uniform ? "uniform" : "log-uniform";
  our_times.print(sizes + ", transduct");
  mi_times.print(sizes + ", mimalloc");
  glibc_times.print(sizes + ", glibc");
}

/// The rate of two threads divided by the rate of one.
double scaling(Churn<Ours>& first, Churn<Ours>& second) {
  const auto work = [](Churn<Ours>& churn) {
    for (int i = 0; i < 2; ++i) churn.run();
  };
  const double in_turn = seconds([&] {
    work(first);
    work(second);
  });
  const double together = seconds([&] {
    const std::jthread other([&] { work(second); });
    work(first);
  });
  return in_turn / together;
}

void two_threads() {
  Allocator shared, own[2];
  Churn first(Ours{shared}, 256, false, 1), second(Ours{shared}, 256, false, 2);
  Churn first_apart(Ours{own[0]}, 256, false, 1), second_apart(Ours{own[1]}, 256, false, 2);
  Samples one_allocator, two_allocators;
  for (int round = 0; round < 4 * rounds + 1; ++round) {
    one_allocator.values.push_back(scaling(first, second));
    two_allocators.values.push_back(scaling(first_apart, second_apart));
  }
  one_allocator.print("threads, shared");
  two_allocators.print("threads, apart");
}

void many_blocks() {
  for (const std::size_t live : {100, 1'000, 10'000, 100'000}) {
    Allocator allocator;
    Churn churn(Ours{allocator}, live, false);
    Samples times, with_handles_cached;
    for (int round = 0; round < rounds; ++round) {
      times.values.push_back(churn.run());
      with_handles_cached.values.push_back(churn.run(/*prefetches=*/true));
    }
    times.print("live, " + std::to_string(live));
    with_handles_cached.print("cached, " + std::to_string(live));
  }
}

template <class Source, class Address>
Samples get_and_touch(Source source, const Address& address) {
  Samples times;
  for (int round = 0; round <= 5; ++round) {
    const double time = seconds([&] {
      const auto block = source.allocate(large_bytes);
      auto* memory = static_cast<volatile char*>(address(block));
      for (std::size_t offset = 0; offset < large_bytes; offset += 4096) memory[offset] = 1;
      source.release(block);
    });
    if (round > 0) times.values.push_back(1e3 * time);
  }
  return times;
}

/// Milliseconds to get a large buffer again, and to write to each 4 KiB of it.
void large_buffer(Malloc mimalloc) {
  Allocator allocator;
  get_and_touch(Ours{allocator}, [](const Block& block) {
    return block.ptr;
  }).print("large, transduct");
  get_and_touch(mimalloc, std::identity()).print("large, mimalloc");
  get_and_touch(Malloc{std::malloc, std::free}, std::identity()).print("large, glibc");
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  if (argc > 1 && std::string(argv[1]) == "--smoke") {
    rounds = 1;
    least_steps = 1000;
    large_bytes = 1 << 20;
  }
  // Loaded privately: linked, it would replace glibc's malloc.
  void* library = dlopen(MIMALLOC_LIBRARY, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    std::fprintf(stderr, "%s\n", dlerror());
    return 1;
  }
  const Malloc mimalloc{reinterpret_cast<void* (*)(std::size_t)>(dlsym(library, "mi_malloc")),
                        reinterpret_cast<void (*)(void*)>(dlsym(library, "mi_free"))};
  warm_pool(mimalloc, false);
  warm_pool(mimalloc, true);
  two_threads();
  many_blocks();
  large_buffer(mimalloc);
}
