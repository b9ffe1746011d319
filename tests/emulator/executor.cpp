#include "emulator/executor.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <random>
#include <vector>

#include "emulator/fiber.hpp"
#include "kernels/cpu/float_mode.hpp"

namespace emulator {

Index threadIdx, blockIdx, blockDim;

namespace {

constexpr unsigned lanes = 32;

enum class Wait { warp, block, finished };

struct Thread {
  Fiber fiber;
  Wait wait = Wait::finished;
};

const std::function<void()>* kernel = nullptr;
std::deque<Thread>& threads = *new std::deque<Thread>;  // Reused by every block.
Thread* current = nullptr;
std::array<std::uint64_t, lanes> offered, exchanged;
std::minstd_rand turns(1);

[[noreturn]] void stop(const char* reason) {
  std::fprintf(stderr, "emulator: block %u: %s\n", blockIdx.x, reason);
  std::abort();
}

void wait_for(Wait wait) {
  current->wait = wait;
  current->fiber.suspend();
}

[[noreturn]] void serve() {
  while (true) {
    (*kernel)();
    wait_for(Wait::finished);
  }
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0U);
  std::shuffle(order.begin(), order.end(), turns);
  return order;
}

/// Runs a warp to the block's next barrier or to its end.
Wait run_warp(unsigned warp) {
  while (true) {
    const unsigned offset = turns(), step = turns() | 1U;  // An odd step visits every lane.
    Wait common{};
    for (unsigned i = 0; i < lanes; ++i) {
      threadIdx.x = warp * lanes + (offset + i * step) % lanes;
      current = &threads[threadIdx.x];
      current->fiber.resume();
      if (i > 0 && current->wait != common) stop("the lanes of a warp wait for different things");
      common = current->wait;
    }
    if (common != Wait::warp) return common;
    exchanged = offered;
  }
}

void run_block() {
  const unsigned warps = blockDim.x / lanes;
  for (unsigned finished = 0; finished < warps;) {
    for (const unsigned warp : shuffled(warps)) {
      if (run_warp(warp) == Wait::finished) ++finished;
    }
    if (finished > 0 && finished < warps) stop("some threads left before a barrier");
  }
}

}  // namespace

void run_grid(unsigned blocks, unsigned count, const std::function<void()>& thread) {
  if (count % lanes != 0) stop("a block is not made of whole warps");
  const transduct::detail::cpu::FloatMode like_ftz;
  while (threads.size() < count) threads.push_back({Fiber(serve)});
  kernel = &thread;
  blockDim.x = count;
  for (const unsigned block : shuffled(blocks)) {
    blockIdx.x = block;
    run_block();
  }
}

void wait_for_block() { wait_for(Wait::block); }

const std::array<std::uint64_t, lanes>& exchange_in_warp(unsigned mask, std::uint64_t value) {
  if (mask != 0xFFFFFFFFU) stop("only whole-warp masks are emulated");
  offered[threadIdx.x % lanes] = value;
  wait_for(Wait::warp);
  return exchanged;
}

const void* aligned(const void* address, std::size_t bytes) {
  if (reinterpret_cast<std::uintptr_t>(address) % bytes != 0) stop("misaligned address");
  return address;
}

}  // namespace emulator
