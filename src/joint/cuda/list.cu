// Lists cells in order. One kernel counts each utterance's, and the next writes them after those of
// the utterances before. Each gives a block to an utterance, and a run of its rows to a thread.
#include "joint/cuda/stages.hpp"
#include "joint/selection.hpp"
#include "kernels/cuda/scan.cuh"

namespace transduct::detail::cuda {
namespace {

constexpr int list_threads = 512;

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

__device__ __forceinline__ int32_t threshold_of(const JointJob& job, const Job& lattices,
                                                int32_t b) {
  __shared__ int32_t counts[norm_bins];
  __shared__ int32_t threshold;
  for (int32_t bin = static_cast<int32_t>(threadIdx.x); bin < norm_bins; bin += list_threads)
    counts[bin] = 0;
  __syncthreads();
  double own = 0, total = 0;
  for_own_rows(job, b, [&](JointCell cell, int32_t row) {
    if (!lattices.is_cell(b, cell.t, cell.u)) return;
    const Norm norm = norm_of(job, row);
    own += norm.clamped;
    if (norm.unclamped > 0) atomicAdd(counts + norm.bin(), 1);
  });
  exclusive_sum<list_threads>(own, total);  // Its barriers also complete the counts.
  if (threadIdx.x == 0) threshold = lowest_kept_bin(counts, job.problem.tolerance * total);
  __syncthreads();
  return threshold;
}

__device__ __forceinline__ int64_t count_own(const JointJob& job, const Job& lattices, int32_t b,
                                             int32_t threshold) {
  int64_t count = 0;
  for_own_rows(job, b, [&](JointCell cell, int32_t row) {
    count += is_listed(job, lattices, cell, row, threshold) ? 1 : 0;
  });
  return count;
}

__global__ void __launch_bounds__(list_threads, 1)
    count_cells(const __grid_constant__ JointJob job, const __grid_constant__ Job lattices,
                bool kept) {
  const auto b = static_cast<int32_t>(blockIdx.x), thread = static_cast<int32_t>(threadIdx.x);
  const int32_t threshold = kept ? threshold_of(job, lattices, b) : all_cells;
  int64_t count = 0;
  exclusive_sum<list_threads>(count_own(job, lattices, b, threshold), count);
  if (thread > 0) return;
  job.workspace.thresholds[b] = threshold;
  job.workspace.counts[b] = static_cast<int32_t>(count);
}

/// The block past the last utterance writes the header.
__global__ void __launch_bounds__(list_threads, 1)
    list_cells(const __grid_constant__ JointJob job, const __grid_constant__ Job lattices,
               bool kept) {
  const JointWorkspace& w = job.workspace;
  const auto b = static_cast<int32_t>(blockIdx.x), thread = static_cast<int32_t>(threadIdx.x);
  int64_t own = 0, own_nan = 0, before = 0;
  for (int32_t other = thread; other < b; other += list_threads) {
    own += w.counts[other];
    own_nan += job.lattices.utterances[other].gradient_is_nan(true) ? 1 : 0;
  }
  exclusive_sum<list_threads>(own, before);
  if (b == lattices.problem.batch) {
    int64_t nan_utterances = 0;
    exclusive_sum<list_threads>(own_nan, nan_utterances);
    if (thread > 0) return;
    const std::uint64_t seed =
        kept ? w.header->seed : job.seed + (job.seed_offset ? *job.seed_offset : 0);
    *w.header = {before, seed, kept ? job.problem.layout_checksum : 0, nan_utterances};
    return;
  }

  const int32_t rows = job.problem.rows_per_utterance(), threshold = w.thresholds[b];
  for (int64_t i = thread; kept && i < rows; i += list_threads)
    w.positions[int64_t{b} * rows + i] = -1;
  int64_t count = 0;  // The sum's barriers put the writes above before those below.
  int64_t position =
      before + exclusive_sum<list_threads>(count_own(job, lattices, b, threshold), count);
  for_own_rows(job, b, [&](JointCell cell, int32_t row) {
    if (!is_listed(job, lattices, cell, row, threshold)) return;
    if (kept) w.positions[row] = static_cast<int32_t>(position);
    w.list[position] = row;
    ++position;
  });
}

}  // namespace

void launch_list(const JointJob& job, bool kept, cudaStream_t stream) {
  const Job lattices = job.lattice_job();
  const int64_t batch = lattices.problem.batch;
  launch("counting cells", count_cells, batch, list_threads, stream, job, lattices, kept);
  launch("listing cells", list_cells, batch + 1, list_threads, stream, job, lattices, kept);
}

}  // namespace transduct::detail::cuda
