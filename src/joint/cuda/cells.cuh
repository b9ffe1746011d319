// For the kernels that give a block to an utterance, and a run of its rows to a thread.
#pragma once

#include "joint/job.hpp"
#include "kernels/cuda/scan.cuh"

namespace transduct::detail::cuda {

inline constexpr int list_threads = 512;

/// Calls `visit(cell, row)` for this thread's run of an ordinary utterance's rows.
template <class Visit>
__device__ __forceinline__ void for_own_rows(const JointJob& job, int32_t b, const Visit& visit) {
  const Utterance& utterance = job.lattices.utterances[b];
  if (utterance.state != State::ordinary) return;
  const int64_t rows = int64_t{utterance.lattice.frames} * job.problem.columns;
  const int64_t share = (rows + list_threads - 1) / list_threads, first = threadIdx.x * share;
  for (int64_t i = first; i < first + share && i < rows; ++i) {
    const auto row = static_cast<int32_t>(utterance.first_row + i);
    visit(job.cell_of(row), row);
  }
}

/// Zeroes `count` integers in shared memory. The whole block calls.
__device__ __forceinline__ void clear_counts(int32_t* counts, int32_t count) {
  for (auto i = static_cast<int32_t>(threadIdx.x); i < count; i += list_threads) counts[i] = 0;
  __syncthreads();
}

}  // namespace transduct::detail::cuda
