// Applies the shortlist's policy on CUDA. Cells are assessed by parts, and a block then decides for
// each utterance.
#include "joint/cuda/parts.cuh"
#include "kernels/cuda/elements.cuh"

namespace transduct::detail::cuda {
namespace {

template <class Real>
__global__ void __launch_bounds__(joint_threads, 2)
    choose_for(const __grid_constant__ JointCall call) {
  const auto b = static_cast<int32_t>(blockIdx.x), thread = static_cast<int32_t>(threadIdx.x);
  const int32_t labels = call.job.lattices.utterances[b].lattice.labels;
  for (int32_t u = thread; u < labels; u += joint_threads) find_first_of_label(call.job, b, u);
  __syncthreads();
  if (thread == 0) choose_shortlist<Math, Real>(call.job, call.lattices, b);
}

template <class Real>
__global__ void __launch_bounds__(joint_threads, 2)
    assess_cells(const __grid_constant__ JointCall call, int32_t round) {
  const Part part(call);
  if (!needs_plan(call.job, part.b, round)) return;
  tally_part(call, part, [&](JointCell cell, int32_t row) {
    const Assessment terms = assess_cell<Math, Real>(call.job, call.lattices, cell, row);
    static_assert(exact_cell < 0, "an exact cell is in no bin");
    return Finding{terms, call.job.workspace.statuses[row]};
  });
}

template <class Real>
__global__ void __launch_bounds__(joint_threads, 2)
    plan_round_for(const __grid_constant__ JointCall call, int32_t round) {
  const auto b = static_cast<int32_t>(blockIdx.x);
  if (!needs_plan(call.job, b, round)) return;
  // Its barriers also complete all reads of what `plan_round` rewrites.
  const Tally tally = collect_tally(call.scratch, b);
  if (threadIdx.x == 0) plan_round<Real>(call.job, b, round, tally.total, tally.bins);
}

}  // namespace

void launch_choose_shortlists(const JointCall& call, cudaStream_t stream) {
  const JointProblem& p = call.job.problem;
  launch("choosing shortlists", p.is_float64() ? choose_for<double> : choose_for<float>, p.batch,
         joint_threads, stream, call);
}

void launch_plan_round(const JointCall& call, int32_t round, cudaStream_t stream) {
  const JointProblem& p = call.job.problem;
  launch("assessing cells", p.is_float64() ? assess_cells<double> : assess_cells<float>,
         call.scratch.parts.count, joint_threads, stream, call, round);
  launch("planning a round", p.is_float64() ? plan_round_for<double> : plan_round_for<float>,
         p.batch, joint_threads, stream, call, round);
}

}  // namespace transduct::detail::cuda
