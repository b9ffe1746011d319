// From the posteriors of a cell's arcs to its gradient, for every variant and back end.
//
// The gradient is occupancy * softmax, less each arc's posterior at that arc's symbol. `V` is a
// real or a vector of them, and `Math` has its `exp`, for x <= 0.
#pragma once

#include "lattice/job.hpp"

namespace transduct::detail {

/// The posteriors of the arcs that use a cell's blank, its label, and its big blanks.
template <class V>
struct Flows {
  V blank, label, others;

  TRANSDUCT_ANYWHERE V total() const { return blank + label + others; }
};

/// Of the arcs that leave the cell at `slot`.
TRANSDUCT_ANYWHERE Flows<double> posteriors_at(const Job& job, int64_t slot) {
  const Variant& variant = job.problem.variant;
  const Workspace& w = job.workspace;
  Flows<double> flows{w.arcs(0)[slot], w.arcs(1)[slot], 0};
  for (int32_t j = 0; variant.kind == Durations::big_blanks && j < variant.duration_count; ++j) {
    flows.others += w.arcs(2 + j)[slot];
  }
  for (int32_t j = 1; variant.kind == Durations::tokens && j < variant.duration_count; ++j) {
    flows.blank += w.arcs(2 * j)[slot];
    flows.label += w.arcs(2 * j + 1)[slot];
  }
  return flows;
}

/// As the gradient weighs them, for cell (t, u) at `slot`.
TRANSDUCT_ANYWHERE Flows<double> flows_at(const Job& job, const Utterance& utterance, int32_t t,
                                          int32_t u, int64_t slot) {
  const Variant& variant = job.problem.variant;
  Flows<double> flows = posteriors_at(job, slot);
  flows.label *= variant.label_weight;
  if (variant.label_pays_blank && u > 0) {
    flows.blank += variant.label_weight * job.workspace.arcs(1)[utterance.slot(t, u - 1)];
  }
  return flows;
}

/// Most of a row's gradient is exp(logit - largest) * weight.
template <class V>
TRANSDUCT_ANYWHERE V row_weight(const Problem& p, const Flows<V>& flows, V rest) {
  return (p.variant.hat ? flows.label : flows.total()) * (1 / (1 + rest));
}

template <class V>
struct AtArcs {
  V blank, label;
};

/// The gradient at a row's blank and label, before the clamp. Where `joined`, the label is blank,
/// and only `blank` counts.
template <class Math, class V, class Mask>
TRANSDUCT_ANYWHERE AtArcs<V> gradient_at_arcs(const Problem& p, const Flows<V>& flows,
                                              AtArcs<V> logits, V largest, V rest, Mask joined) {
  // It is other * p - own * (1 - p), with `own` that symbol's flow. Forming 1 - p from `rest`
  // keeps its digits when p is near 1.
  const auto at_symbol = [&](V logit, V own, V other) -> V {
    if (!p.fused_log_softmax) return -own;
    const V difference = logit - largest, term = Math::exp(difference < 0 ? difference : V{});
    return (other * term - own * ((1 - term) + rest)) * (1 / (1 + rest));
  };
  if (p.variant.hat) {
    const V odds = Math::exp(logits.blank < 0 ? logits.blank : -logits.blank);
    const V lean =
        logits.blank < 0 ? flows.label * odds - flows.blank : flows.label - flows.blank * odds;
    return {lean / (1 + odds), at_symbol(logits.label, flows.label, V{})};
  }
  return {at_symbol(logits.blank, joined ? flows.blank + flows.label : flows.blank,
                    joined ? flows.others : flows.label + flows.others),
          at_symbol(logits.label, flows.label, flows.blank + flows.others)};
}

/// What multiplies the softmax at the durations' columns. FastEmit weighs it only among tokens.
TRANSDUCT_ANYWHERE double duration_occupancy(const Job& job, int64_t slot) {
  const Variant& variant = job.problem.variant;
  Flows<double> flows = posteriors_at(job, slot);
  if (variant.kind == Durations::big_blanks) flows.label *= variant.label_weight;
  return flows.total();
}

/// The gradient at `duration_column(j)`, clamped if that is a token's.
TRANSDUCT_ANYWHERE double gradient_at_duration(const Job& job, int64_t cell, int64_t slot,
                                               int32_t j, double occupancy) {
  const Problem& p = job.problem;
  const Workspace& w = job.workspace;
  if (p.variant.kind == Durations::ignored) return 0;
  const double expected = occupancy * w.probabilities(j)[cell];
  if (p.variant.kind == Durations::tokens) {
    return expected - (w.arcs(2 * j)[slot] + w.arcs(2 * j + 1)[slot]);
  }
  const double value = expected - w.arcs(2 + j)[slot];
  return value > p.clamp ? p.clamp : (value < -p.clamp ? -p.clamp : value);
}

/// Writes one cell of `job.posteriors`.
template <class Real>
TRANSDUCT_ANYWHERE void write_posteriors(const Job& job, int64_t b, int32_t t, int32_t u) {
  const Utterance& utterance = job.workspace.utterances[b];
  Flows<double> flows{};
  const bool inside = job.is_cell(b, t, u);
  if (utterance.is_lost(inside)) flows = {not_a_number, not_a_number, 0};
  if (utterance.state == State::ordinary && inside)
    flows = posteriors_at(job, utterance.slot(t, u));
  const PosteriorsOut& out = job.posteriors;
  Real* pair = static_cast<Real*>(out.data) + 2 * ((b * out.frames + t) * out.columns + u);
  pair[0] = static_cast<Real>(flows.blank + flows.others);
  pair[1] = static_cast<Real>(flows.label);
}

}  // namespace transduct::detail
