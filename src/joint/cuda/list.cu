// Lists cells in order. One kernel counts each utterance's, and the next writes them after those of
// the utterances before.
#include "joint/cuda/cells.cuh"
#include "joint/cuda/stages.hpp"

namespace transduct::detail::cuda {
namespace {

/// Sets an utterance's threshold for `to_backward`. The whole block calls.
__device__ __forceinline__ void choose_threshold(const JointJob& job, const Job& lattices,
                                                 int32_t b) {
  __shared__ int32_t counts[bin_count];
  clear_counts(counts, bin_count);
  double own = 0, total = 0;
  for_own_rows(job, b, [&](JointCell cell, int32_t row) {
    if (!lattices.is_cell(b, cell.t, cell.u)) return;
    const Norm norm = norm_of(job, row);
    own += norm.clamped;
    if (norm.unclamped > 0) atomicAdd(counts + bin_of(norm.unclamped), 1);
  });
  exclusive_sum<list_threads>(own, total);  // Its barriers also complete the counts.
  if (threadIdx.x == 0)
    job.workspace.progress[b].threshold = backward_threshold(job, b, counts, total);
  __syncthreads();
}

__device__ __forceinline__ int64_t count_own(const JointJob& job, const Job& lattices,
                                             Selection selection, int32_t b) {
  int64_t count = 0;
  for_own_rows(job, b, [&](JointCell cell, int32_t row) {
    count += is_listed(job, lattices, selection, cell, row) ? 1 : 0;
  });
  return count;
}

__global__ void __launch_bounds__(list_threads, 1)
    count_cells(const __grid_constant__ JointJob job, const __grid_constant__ Job lattices,
                Selection selection) {
  const auto b = static_cast<int32_t>(blockIdx.x);
  if (selection == Selection::to_backward) choose_threshold(job, lattices, b);
  int64_t count = 0;
  exclusive_sum<list_threads>(count_own(job, lattices, selection, b), count);
  if (threadIdx.x == 0)
    note_count(job.workspace.progress[b], selection, static_cast<int32_t>(count));
}

__device__ __forceinline__ void write_header(const JointJob& job, Selection selection,
                                             int64_t listed, int64_t nan_utterances) {
  JointHeader& header = *job.workspace.header;
  header.listed = listed;
  header.nan_utterances = nan_utterances;
  if (is_first(selection)) header.seed = job.seed + (job.seed_offset ? *job.seed_offset : 0);
  if (makes_exact(selection)) header.exact_cells += listed;
  if (selection == Selection::to_backward) header.layout_checksum = job.problem.layout_checksum;
}

/// The block past the last utterance writes the header.
__global__ void __launch_bounds__(list_threads, 1)
    list_cells(const __grid_constant__ JointJob job, const __grid_constant__ Job lattices,
               Selection selection) {
  const JointWorkspace& w = job.workspace;
  const auto b = static_cast<int32_t>(blockIdx.x), thread = static_cast<int32_t>(threadIdx.x);
  int64_t own = 0, own_nan = 0, before = 0;
  for (int32_t other = thread; other < b; other += list_threads) {
    own += w.progress[other].count;
    own_nan += job.lattices.utterances[other].gradient_is_nan(true) ? 1 : 0;
  }
  exclusive_sum<list_threads>(own, before);
  if (b == job.problem.batch) {
    int64_t nan_utterances = 0;
    exclusive_sum<list_threads>(own_nan, nan_utterances);
    if (thread == 0) write_header(job, selection, before, nan_utterances);
    return;
  }

  if (thread == 0) w.progress[b].first = static_cast<int32_t>(before);
  const bool for_backward = selection == Selection::to_backward;
  const int32_t rows = job.problem.rows_per_utterance();
  for (int64_t i = thread; for_backward && i < rows; i += list_threads) {
    w.positions[int64_t{b} * rows + i] = -1;
  }
  int64_t count = 0;  // The sum's barriers put the writes above before those below.
  int64_t position =
      before + exclusive_sum<list_threads>(count_own(job, lattices, selection, b), count);
  for_own_rows(job, b, [&](JointCell cell, int32_t row) {
    const bool listed = is_listed(job, lattices, selection, cell, row);
    mark(job, selection, row, listed);
    if (!listed) return;
    if (for_backward) w.positions[row] = static_cast<int32_t>(position);
    w.list[position] = row;
    ++position;
  });
}

}  // namespace

void launch_list(const JointJob& job, Selection selection, cudaStream_t stream) {
  const Job lattices = job.lattice_job();
  const int64_t batch = job.problem.batch;
  launch("counting cells", count_cells, batch, list_threads, stream, job, lattices, selection);
  launch("listing cells", list_cells, batch + 1, list_threads, stream, job, lattices, selection);
}

}  // namespace transduct::detail::cuda
