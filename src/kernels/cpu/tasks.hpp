#pragma once

#include "kernels/cpu/float_mode.hpp"
#include "runtime/instruction_set.hpp"
#include "runtime/parallel.hpp"
#include "transduct/stream.hpp"

namespace transduct::detail::cpu {

/// `parallel_tasks`, in the kernels' floating-point mode.
template <class Task>
void run_tasks(std::int64_t count, const Task& task) {
  parallel_tasks(count, [&](std::int64_t i) {
    const FloatMode mode;
    task(i);
  });
}

/// Queues `work`, or does it now if there is no stream.
template <class Work>
void run_on(const Stream& stream, const Work& work) {
  // These throw for a bad setting before anything is queued or written.
  chosen_instruction_set();
  current_team();
  if (!stream) return work();
  stream.launch(work);
}

}  // namespace transduct::detail::cpu
