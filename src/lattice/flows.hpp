// From the posteriors of a cell's arcs to its gradient, for every variant and back end.
//
// The gradient is occupancy * softmax, less each arc's posterior at that arc's symbol. Under HAT,
// blank has its own sigmoid, and only the label's posterior multiplies the softmax. For inputs that
// are log-probabilities there is no softmax term.
//
// `V` is a real or a vector of them, and `Math` has its `exp`, for x <= 0.
#pragma once

#include "lattice/job.hpp"

namespace transduct::detail {

/// A cell's *flows*: the summed posteriors of the arcs that use its blank, its label, and its big
/// blanks (`others`). Their total is the cell's occupancy.
template <class V>
struct Flows {
  V blank, label, others;

  TRANSDUCT_ANYWHERE V total() const { return blank + label + others; }
};

/// The flows of the arcs that leave the cell at `slot`.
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

/// The flows that the gradient of cell (t, u), at `slot`, is made from. FastEmit scales the
/// label's, and under the constrained topology the label arc from (t, u-1) also uses this cell's
/// blank.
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

/// At a symbol that no arc uses, the gradient is exp(logit - largest) times this. The row's softmax
/// is exp(logit - largest) / (1 + rest).
template <class V>
TRANSDUCT_ANYWHERE V row_weight(const Problem& p, const Flows<V>& flows, V rest) {
  return (p.variant.hat ? flows.label : flows.total()) * (1 / (1 + rest));
}

/// A value for a row's blank and one for its label.
template <class V>
struct AtArcs {
  V blank, label;
};

/// The gradient at a row's blank and label, before the clamp. Where `label_is_blank`, the two
/// are one symbol, whose gradient is returned in `blank`.
template <class Math, class V, class Mask>
TRANSDUCT_ANYWHERE AtArcs<V> gradient_at_arcs(const Problem& p, const Flows<V>& flows,
                                              AtArcs<V> logits, V largest, V rest,
                                              Mask label_is_blank) {
  // It is other * p - own * (1 - p), with `own` that symbol's flow. Forming 1 - p from `rest`
  // keeps its digits when p is near 1.
  const auto at_symbol = [&](V logit, V own, V other) -> V {
    if (!p.fused_log_softmax) return -own;
    const V difference = logit - largest, term = Math::exp(difference < 0 ? difference : V{});
    return (other * term - own * ((1 - term) + rest)) * (1 / (1 + rest));
  };
  if (p.variant.hat) {
    const V odds = Math::exp(logits.blank < 0 ? logits.blank : -logits.blank);
    const V numerator =
        logits.blank < 0 ? flows.label * odds - flows.blank : flows.label - flows.blank * odds;
    return {numerator / (1 + odds), at_symbol(logits.label, flows.label, V{})};
  }
  return {at_symbol(logits.blank, label_is_blank ? flows.blank + flows.label : flows.blank,
                    label_is_blank ? flows.others : flows.label + flows.others),
          at_symbol(logits.label, flows.label, flows.blank + flows.others)};
}

/// The occupancy that multiplies the softmax at the durations' columns. FastEmit changes it for big
/// blanks, which share the labels' softmax, but not for TDT's durations, which have their own.
TRANSDUCT_ANYWHERE double duration_occupancy(const Job& job, int64_t slot) {
  const Variant& variant = job.problem.variant;
  Flows<double> flows = posteriors_at(job, slot);
  if (variant.kind == Durations::big_blanks) flows.label *= variant.label_weight;
  return flows.total();
}

/// The gradient at `duration_column(j)`, before `upstream`. Only a big blank's is clamped.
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

}  // namespace transduct::detail
