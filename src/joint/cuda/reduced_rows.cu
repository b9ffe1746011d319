// From reduced rows to the arcs' scores, and from the arcs' posteriors to the rows' gradient or the
// labels' confidences.
#include "joint/confidences.hpp"
#include "joint/cuda/parts.cuh"
#include "kernels/cuda/elements.cuh"
#include "lattice/cuda/arc_writer.cuh"

namespace transduct::detail::cuda {
namespace {

template <class Real>
__global__ void __launch_bounds__(joint_threads, 2)
    score_rows(const __grid_constant__ JointCall call, const int32_t* wanted) {
  const JointJob& job = call.job;
  const Part part(call);
  if (wanted != nullptr && wanted[part.b] == 0) return;
  Utterance& utterance = job.lattices.utterances[part.b];
  part.for_own_rows(job, [&](JointCell cell, int32_t row) {
    if (cell.u > utterance.lattice.labels) return;
    const ArcWriter arcs{job.lattices, utterance.cell(cell.t, cell.u),
                         utterance.slot(cell.t, cell.u)};
    if (!call.lattices.is_cell(cell.b, cell.t, cell.u)) {  // It lies outside the windows.
      for (int32_t k = 0; k < job.problem.variant.arc_count(); ++k) arcs.put_arc(k, -infinity);
      return;
    }
    const auto duration_logit = [&](int32_t j) -> double {
      return job.reduced_row<Real>(row)[reduced_durations + j];
    };
    const double nan_if_bad =
        softmax_of<Math, Real>(job, cell, row)
            .score(call.lattices.earliness(cell.b, cell.t), duration_logit, arcs);
    if (isnan(nan_if_bad)) utterance.saw_not_finite = 1;
  });
}

template <class Real>
__global__ void __launch_bounds__(joint_threads, 2)
    differentiate_rows(const __grid_constant__ JointCall call) {
  const JointJob& job = call.job;
  const Part part(call);
  const Utterance& utterance = job.lattices.utterances[part.b];
  tally_part(call, part, [&](JointCell cell, int32_t row) {
    if (job.workspace.statuses[row] != exact_cell) return Finding{};
    const int64_t slot = utterance.slot(cell.t, cell.u);
    const auto gradient = softmax_of<Math, Real>(job, cell, row)
                              .gradient(flows_at(call.lattices, utterance, cell.t, cell.u, slot));
    Real* reduced = job.reduced_row<Real>(row);
    reduced[reduced_blank] = static_cast<Real>(gradient.blank);
    reduced[reduced_label] = static_cast<Real>(gradient.label);
    reduced[reduced_others] = static_cast<Real>(gradient.others);
    write_duration_gradients(call.lattices, utterance.cell(cell.t, cell.u), slot, reduced);
    const Norm norm = norm_of(job, row);
    return Finding{{0, norm.clamped}, norm.unclamped > 0 ? bin_of(norm.unclamped) : -1};
  });
}

/// A block has an utterance.
__global__ void __launch_bounds__(joint_threads)
    choose_thresholds(const __grid_constant__ JointCall call) {
  const auto b = static_cast<int32_t>(blockIdx.x);
  const Tally tally = collect_tally(call.scratch, b);
  if (threadIdx.x > 0) return;
  call.job.workspace.progress[b].threshold =
      backward_threshold(call.job, b, tally.bins, tally.total.norm);
}

/// A thread has a label.
template <class Real>
__global__ void __launch_bounds__(joint_threads, 2)
    report_confidences(const __grid_constant__ JointCall call) {
  const JointJob& job = call.job;
  const int64_t index = int64_t{blockIdx.x} * joint_threads + threadIdx.x;
  if (index >= job.problem.batch * job.problem.label_slots) return;
  write_confidence<Math, Real>(job, call.lattices, index);
}

}  // namespace

void launch_score_rows(const JointCall& call, const int32_t* wanted, cudaStream_t stream) {
  const auto kernel = call.job.problem.is_float64() ? score_rows<double> : score_rows<float>;
  launch("scoring the reduced rows", kernel, call.scratch.parts.count, joint_threads, stream, call,
         wanted);
}

void launch_confidences(const JointCall& call, cudaStream_t stream) {
  const JointProblem& p = call.job.problem;
  const auto kernel = p.is_float64() ? report_confidences<double> : report_confidences<float>;
  launch("the labels' confidences", kernel, divide_up(p.batch * p.label_slots, joint_threads),
         joint_threads, stream, call);
}

void launch_differentiate_rows(const JointCall& call, cudaStream_t stream) {
  const JointProblem& p = call.job.problem;
  const auto kernel = p.is_float64() ? differentiate_rows<double> : differentiate_rows<float>;
  launch("the reduced rows' gradient", kernel, call.scratch.parts.count, joint_threads, stream,
         call);
  launch("choosing thresholds", choose_thresholds, p.batch, joint_threads, stream, call);
}

}  // namespace transduct::detail::cuda
