// From a cell's logits to the scores of its arcs, for every variant and back end.
//
// `V` is a double or a vector of them, and `Math` has its `exp`, for x <= 0, and its `log1p`.
// `logit(j)` gives the cell's logit at `duration_column(j)`. `cell` stores what it is given: see
// `ArcWriter` in either back end.
#pragma once

#include <cfloat>

#include "lattice/problem.hpp"

namespace transduct::detail {

/// A token's log-probability is its logit - largest - log_sum. Under HAT the sum leaves out blank.
template <class V>
struct TokenLogits {
  V blank, label, largest, log_sum;
};

/// TDT: the arcs of every duration, from the tokens' scores. Returns NaN if a logit is NaN or +inf.
template <class Math, class V, class Logit, class Cell>
TRANSDUCT_ANYWHERE V score_durations(const Problem& p, V blank, V label, const Logit& logit,
                                     const Cell& cell) {
  const int32_t count = p.variant.duration_count;
  // The softmax's terms are summed without the largest, which is 1, so that log1p keeps digits.
  V largest = V{} - DBL_MAX, below{}, ties = V{} - 1;
  for (int32_t j = 0; j < count; ++j) {
    const V value = logit(j);
    largest = value > largest ? value : largest;
  }
  for (int32_t j = 0; j < count; ++j) {
    const V difference = logit(j) - largest, term = Math::exp(difference);
    below += difference < 0 ? term : V{};
    ties += difference < 0 ? V{} : term;
  }
  const V rest = (ties < 0 ? V{} : ties) + below, log_sum = Math::log1p(rest);
  for (int32_t j = 0; j < count; ++j) {
    const V score = logit(j) - largest - log_sum;
    cell.put_arcs(2 * j, blank + score, label + score);
    cell.put_probability(j, Math::exp(score));
  }
  return rest;
}

/// Gives `cell` the score of each arc and the probability of each duration. Returns NaN if a logit
/// that `log_sum` does not cover is NaN or +inf, and else some finite number.
template <class Math, class V, class Logit, class Cell>
TRANSDUCT_ANYWHERE V score_arcs(const Problem& p, const TokenLogits<V>& row, V earliness,
                                const Logit& logit, const Cell& cell) {
  const Variant& variant = p.variant;
  V blank = row.blank - row.largest - row.log_sum, label = row.label - row.largest - row.log_sum;
  V nan_if_bad{};
  if (variant.hat) {
    const V negative = row.blank < 0 ? row.blank : V{}, positive = row.blank < 0 ? V{} : row.blank;
    const V tail = Math::log1p(Math::exp(negative - positive));
    blank = negative - tail;
    label -= positive + tail;
    nan_if_bad = positive * 0;  // Both NaN and +inf make this NaN.
  }
  blank -= variant.sigma;
  label += variant.delay_penalty * earliness - variant.sigma;
  if (variant.kind == Durations::tokens) return score_durations<Math>(p, blank, label, logit, cell);

  cell.put_arcs(0, blank, label);
  for (int32_t j = 0; variant.kind == Durations::big_blanks && j < variant.duration_count; ++j) {
    const V score = logit(j) - row.largest - row.log_sum;
    cell.put_arc(2 + j, score - variant.sigma);
    cell.put_probability(j, Math::exp(score));
  }
  return nan_if_bad;
}

}  // namespace transduct::detail
