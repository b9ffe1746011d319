// The softmax of a reduced row, from which its arcs are scored and its gradient is made, on every
// back end. `V` is a double or a vector of them, and `Math` is as in lattice/scoring.hpp.
#pragma once

#include "joint/problem.hpp"
#include "lattice/flows.hpp"
#include "lattice/scoring.hpp"

namespace transduct::detail {

/// A cell's tokens, as `JointWorkspace` keeps them. `label` is -inf where the label is blank.
template <class V>
struct ReducedTokens {
  V blank, label, others_largest, others_rest;
};

template <class V>
struct ReducedGradient {
  V blank, label, others;
};

template <class Math, class V, class Mask>
class ReducedSoftmax {
 public:
  TRANSDUCT_ANYWHERE ReducedSoftmax(const Problem& p, const ReducedTokens<V>& row,
                                    Mask label_is_blank)
      : p_(p),
        arcs_{row.blank, label_is_blank ? row.blank : row.label},
        label_is_blank_(label_is_blank) {
    const V blank = p.variant.hat ? V{} - infinity : row.blank;  // HAT's softmax leaves it out.
    largest_ = row.others_largest;                               // Never -inf.
    largest_ = blank > largest_ ? blank : largest_;
    largest_ = row.label > largest_ ? row.label : largest_;

    // The terms that equal 1 are counted apart, so that leaving one of them out rounds nothing.
    V below{}, ties = V{} - 1;
    const auto add = [&](V logit) -> V {
      const V difference = logit - largest_, term = Math::exp(difference);
      below += difference < 0 ? term : V{};
      ties += difference < 0 ? V{} : term;
      return term;
    };
    add(blank);
    add(row.label);
    const V top_other = add(row.others_largest);
    others_ = top_other * (1 + row.others_rest);
    const V rest = ties + (below + top_other * row.others_rest);
    rest_ = rest < 0 ? V{} : rest;
  }

  /// Scores the cell's arcs, as `score_arcs` does. Returns NaN if any logit is NaN or +inf.
  template <class Logit, class Cell>
  TRANSDUCT_ANYWHERE V score(V earliness, const Logit& duration_logit, const Cell& cell) const {
    const TokenLogits<V> tokens{arcs_.blank, arcs_.label, largest_, Math::log1p(rest_)};
    return score_arcs<Math>(p_, tokens, earliness, duration_logit, cell) + rest_;
  }

  /// The probability of the likeliest token. Under HAT, that of blank or of the likeliest label
  /// among the labels.
  TRANSDUCT_ANYWHERE V likeliest() const {
    const V in_softmax = 1 / (1 + rest_);
    if (!p_.variant.hat) return in_softmax;
    const V blank = 1 / (1 + Math::exp(arcs_.blank > 0 ? -arcs_.blank : V{}));  // At least 1/2.
    return blank > in_softmax ? blank : in_softmax;
  }

  /// With no duration, `sigma` or penalty in it.
  TRANSDUCT_ANYWHERE V label_probability() const {
    const V in_softmax = Math::exp(arcs_.label - largest_) / (1 + rest_);
    if (!p_.variant.hat) return in_softmax;
    const V odds = Math::exp(arcs_.blank < 0 ? arcs_.blank : -arcs_.blank);
    return in_softmax * (arcs_.blank < 0 ? 1 : odds) / (1 + odds);
  }

  /// Before the clamp and `upstream`.
  TRANSDUCT_ANYWHERE ReducedGradient<V> gradient(const Flows<V>& flows) const {
    const AtArcs<V> at = gradient_at_arcs<Math>(p_, flows, arcs_, largest_, rest_, label_is_blank_);
    return {at.blank, label_is_blank_ ? V{} : at.label, row_weight(p_, flows, rest_) * others_};
  }

 private:
  const Problem& p_;
  AtArcs<V> arcs_;  // The logits that the two arcs use.
  Mask label_is_blank_;
  V largest_, rest_;  // The softmax is exp(logit - largest_) / (1 + rest_).
  V others_;          // The sum of exp(logit - largest_) over the others.
};

/// Replaces the durations' logits in a cell's reduced row by their gradient.
template <class Real>
TRANSDUCT_ANYWHERE void write_duration_gradients(const Job& job, int64_t cell, int64_t slot,
                                                 Real* row) {
  const int32_t count = job.problem.variant.duration_count;
  if (count == 0) return;
  const double occupancy = duration_occupancy(job, slot);
  for (int32_t j = 0; j < count; ++j) {
    row[reduced_durations + j] =
        static_cast<Real>(gradient_at_duration(job, cell, slot, j, occupancy));
  }
}

}  // namespace transduct::detail
