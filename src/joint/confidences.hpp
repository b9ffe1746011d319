// The probability of each label where the best path emits it, on every back end.
#pragma once

#include "joint/shortlist.hpp"
#include "lattice/outputs.hpp"

namespace transduct::detail {

/// The outputs that the lattice's own stage writes. If confidences are wanted, `write_confidence`
/// writes all the labels' outputs, so that each label's frame is searched for once.
inline LatticeOutputs outputs_without_confidences(const JointJob& job) {
  LatticeOutputs outputs = job.outputs;
  if (outputs.label_confidences != nullptr)
    outputs.label_frames = outputs.label_durations = nullptr;
  return outputs;
}

/// Writes one entry of each of the labels' outputs, while the reduced rows still hold logits. The
/// path's cells are exact. `lattices` is `job.lattice_job()`.
template <class Math, class Real>
TRANSDUCT_ANYWHERE void write_confidence(const JointJob& job, const Job& lattices, int64_t index) {
  const JointProblem& p = job.problem;
  const auto b = static_cast<int32_t>(index / p.label_slots);
  const auto u = static_cast<int32_t>(index % p.label_slots);
  const int32_t t = write_label_outputs(lattices, job.outputs, index).frame;
  double confidence = 0;
  if (t >= 0) {
    const int32_t row = (b * p.frames + t) * p.columns + u;
    confidence = softmax_of<Math, Real>(job, {b, t, u}, row).label_probability();
  }
  static_cast<Real*>(job.outputs.label_confidences)[index] = static_cast<Real>(confidence);
}

}  // namespace transduct::detail
