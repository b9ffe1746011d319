// Running the CPU kernels on threads and streams.
#pragma once

#include <algorithm>

#include "kernels/cpu/float_mode.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/instruction_set.hpp"
#include "runtime/observation.hpp"
#include "runtime/parallel.hpp"
#include "transduct/stream.hpp"

namespace transduct::detail::cpu {

/// `parallel_tasks`, in the kernels' floating-point mode.
template <class Task>
void run_tasks(std::int64_t count, const Task& task, Schedule schedule = Schedule::in_order) {
  parallel_tasks(
      count,
      [&](std::int64_t i) {
        const FloatMode mode;
        task(i);
      },
      schedule);
}

/// Work is counted in elements read. Less than this does not repay waking a thread.
inline constexpr int64_t smallest_task = 1 << 16;

/// Runs `task(first, end)` over parts of [0, count), where each item is `work` elements' worth.
template <class Task>
void run_in_parts(int64_t count, int64_t work, const Task& task) {
  // Parts are long, for the prefetcher, but many enough to even out items that are skipped.
  constexpr int64_t parts_per_thread = 32;
  constexpr int64_t largest_task = 1 << 24;  // Some tens of milliseconds, so that Ctrl-C is prompt.
  const int64_t even = count / (current_team().size * parts_per_thread);
  const int64_t step = std::clamp(even, smallest_task / work, largest_task / work) + 1;
  run_tasks(
      divide_up(count, step), [&](int64_t i) { task(i * step, std::min(count, (i + 1) * step)); },
      Schedule::in_shares);
}

/// Queues `work`, or does it now if there is no stream.
template <class Work>
void run_on(const Stream& stream, const Observer& observer, const Work& work) {
  // These throw for a bad setting before anything is queued or written.
  chosen_instruction_set();
  current_team();
  const auto observed = [observer, work] {
    Observation observation(observer);
    work();
  };
  if (!stream) return observed();
  stream.launch(observed);
}

}  // namespace transduct::detail::cpu
