// Applies the shortlist's policy on CUDA. A block has an utterance.
#include "joint/cuda/cells.cuh"
#include "joint/cuda/stages.hpp"
#include "joint/shortlist.hpp"
#include "kernels/cuda/elements.cuh"

namespace transduct::detail::cuda {
namespace {

template <class Real>
__global__ void __launch_bounds__(list_threads, 1)
    choose_for(const __grid_constant__ JointJob job) {
  const auto b = static_cast<int32_t>(blockIdx.x), thread = static_cast<int32_t>(threadIdx.x);
  for (int32_t u = thread; u < job.lattices.utterances[b].lattice.labels; u += list_threads) {
    find_first_of_label(job, b, u);
  }
  __syncthreads();
  if (thread == 0) choose_shortlist<Math, Real>(job, b);
}

template <class Real>
__global__ void __launch_bounds__(list_threads, 1)
    plan_round_for(const __grid_constant__ JointJob job, const __grid_constant__ Job lattices,
                   int32_t round) {
  __shared__ int32_t counts[bin_count];
  const auto b = static_cast<int32_t>(blockIdx.x);
  if (job.workspace.progress[b].shortlist_size == 0) return;
  clear_counts(counts, bin_count);
  Assessment own{}, total{};
  for_own_rows(job, b, [&](JointCell cell, int32_t row) {
    if (!lattices.is_cell(b, cell.t, cell.u)) return;
    const Assessment found = assess_cell<Math, Real>(job, lattices, cell, row);
    own.bounded_occupancy += found.bounded_occupancy;
    own.norm += found.norm;
    const std::int16_t status = job.workspace.statuses[row];
    if (status != exact_cell) atomicAdd(counts + status, 1);
  });
  // Their barriers also complete the counts, and all reads of what `plan_round` rewrites.
  exclusive_sum<list_threads>(own.bounded_occupancy, total.bounded_occupancy);
  exclusive_sum<list_threads>(own.norm, total.norm);
  if (threadIdx.x == 0) plan_round<Real>(job, b, round, total, counts);
}

}  // namespace

void launch_choose_shortlists(const JointJob& job, cudaStream_t stream) {
  const auto kernel = job.problem.is_float64() ? choose_for<double> : choose_for<float>;
  launch("choosing shortlists", kernel, job.problem.batch, list_threads, stream, job);
}

void launch_plan_round(const JointJob& job, int32_t round, cudaStream_t stream) {
  const auto kernel = job.problem.is_float64() ? plan_round_for<double> : plan_round_for<float>;
  launch("planning a round", kernel, job.problem.batch, list_threads, stream, job,
         job.lattice_job(), round);
}

}  // namespace transduct::detail::cuda
