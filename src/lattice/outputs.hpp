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

struct LabelEmission {
  int32_t frame = -1, duration = 0;
};

/// Where the best path emits label u, if it does. Its arcs have the posterior 1.
TRANSDUCT_ANYWHERE LabelEmission emission_of(const Job& job, int64_t b, int32_t u) {
  if (!job.has_posteriors()) return {};
  const Variant& variant = job.problem.variant;
  const Utterance& utterance = job.workspace.utterances[b];
  if (utterance.state != State::ordinary || u >= utterance.lattice.labels) return {};
  for (int32_t t = 0; t < utterance.lattice.frames; ++t) {
    const int64_t slot = utterance.slot(t, u);
    for (int32_t k = 0; k < variant.arc_count(); ++k) {
      const Arc arc = variant.arc(k);
      if (arc.labels == 1 && job.workspace.arcs(k)[slot] == 1) return {t, arc.frames};
    }
  }
  return {};
}

/// Writes one entry of `label_frames` and of `label_durations`, as far as they are wanted, and
/// returns both.
TRANSDUCT_ANYWHERE LabelEmission write_label_outputs(const Job& job, const LatticeOutputs& out,
                                                     int64_t index) {
  const int64_t slots = job.problem.label_slots;
  const LabelEmission found = emission_of(job, index / slots, static_cast<int32_t>(index % slots));
  if (out.label_frames != nullptr) out.label_frames[index] = found.frame;
  if (out.label_durations != nullptr) out.label_durations[index] = found.duration;
  return found;
}

}  // namespace transduct::detail
