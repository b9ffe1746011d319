// Writes `LatticeOutputs` from the posteriors that forward left, on every back end.
#pragma once

#include "lattice/flows.hpp"

namespace transduct::detail {

/// The flows of (t, u), which may be padding. NaN where the gradient would be.
TRANSDUCT_ANYWHERE Flows<double> flows_to_report(const Job& job, int64_t b, int32_t t, int32_t u) {
  if (!job.has_posteriors()) return {not_a_number, not_a_number, 0};
  const Utterance& utterance = job.workspace.utterances[b];
  const bool inside = job.is_cell(b, t, u);
  if (utterance.gradient_is_nan(inside)) return {not_a_number, not_a_number, 0};
  if (utterance.state != State::ordinary || !inside) return {};
  return posteriors_at(job, utterance.slot(t, u));
}

/// Writes one cell of `posteriors` and of `occupancy`, as far as they are wanted.
template <class Real>
TRANSDUCT_ANYWHERE void write_cell_outputs(const Job& job, const LatticeOutputs& out, int64_t b,
                                           int32_t t, int32_t u) {
  const Flows<double> flows = flows_to_report(job, b, t, u);
  const auto blank = static_cast<Real>(flows.blank + flows.others);
  const auto label = static_cast<Real>(flows.label);
  const int64_t index = (b * out.frames + t) * out.columns + u;
  if (out.posteriors != nullptr) {
    static_cast<Real*>(out.posteriors)[2 * index] = blank;
    static_cast<Real*>(out.posteriors)[2 * index + 1] = label;
  }
  if (out.occupancy != nullptr) static_cast<Real*>(out.occupancy)[index] = blank + label;
}

/// The frame at which the best path emits label u, or -1. Its arcs have the posterior 1.
TRANSDUCT_ANYWHERE int64_t label_frame(const Job& job, int64_t b, int32_t u) {
  if (!job.has_posteriors()) return -1;
  const Utterance& utterance = job.workspace.utterances[b];
  if (utterance.state != State::ordinary || u >= utterance.lattice.labels) return -1;
  for (int32_t t = 0; t < utterance.lattice.frames; ++t) {
    if (posteriors_at(job, utterance.slot(t, u)).label == 1) return t;
  }
  return -1;
}

}  // namespace transduct::detail
