// Which member of the transducer family a problem is: its arcs, and how they are scored.
#pragma once

#include "runtime/arithmetic.hpp"
#include "transduct/rnnt.hpp"

namespace transduct::detail {

/// An arc leads from (t, u) to (t + frames, u + labels).
struct Arc {
  int32_t frames, labels;

  /// False for TDT's blank of duration 0. No path may take it, but it keeps its number.
  TRANSDUCT_ANYWHERE bool exists() const { return frames + labels > 0; }
};

/// What the durations belong to. Each duration has a column of the logits.
enum class Durations : int32_t {
  none,
  tokens,      // TDT. Arc 2j is a blank and arc 2j + 1 a label, each of duration j.
  big_blanks,  // Arc 2 + j is big blank j.
  ignored,     // TDT's logits under the plain loss.
};

/// The arcs that leave a cell are numbered. Arc 0 is a blank and arc 1 a label.
struct Variant {
  double label_weight;  // 1 + FastEmit's lambda.
  double delay_penalty;
  double sigma;
  bool label_takes_frame;  // The modified and the constrained topology.
  bool label_pays_blank;   // Constrained: a label arc also pays the blank of (t, u+1).
  bool hat;
  bool windowed;
  bool best_path;  // The best path stands in for the sum of all, so posteriors are 0 or 1.
  Durations kind;
  int32_t duration_count;
  int32_t durations[max_durations];

  /// Whether the arcs have durations, whose probabilities the workspace then keeps.
  TRANSDUCT_ANYWHERE bool is_timed() const {
    return kind == Durations::tokens || kind == Durations::big_blanks;
  }
  /// Whether the lattice needs the general method of any_arcs.hpp. If not, it is a sum over the
  /// usual blank and label arc, for which two_arcs.hpp has a faster one.
  TRANSDUCT_ANYWHERE bool has_general_arcs() const {
    return is_timed() || label_takes_frame || best_path;
  }

  /// Whether some option adds to the arcs' scores, so that a cost may truly be negative.
  TRANSDUCT_ANYWHERE bool has_bonus() const { return delay_penalty != 0 || sigma < 0; }

  TRANSDUCT_ANYWHERE int32_t arc_count() const {
    if (kind == Durations::tokens) return 2 * duration_count;
    return kind == Durations::big_blanks ? 2 + duration_count : 2;
  }

  TRANSDUCT_ANYWHERE Arc arc(int32_t k) const {
    if (kind == Durations::tokens) return {durations[k / 2], k % 2};
    if (k == 1) return {label_takes_frame ? 1 : 0, 1};
    return {k == 0 ? 1 : durations[k - 2], 0};
  }

  /// Which duration arc k has the logit of, or -1 if none.
  TRANSDUCT_ANYWHERE int32_t duration_of(int32_t k) const {
    return kind == Durations::tokens ? k / 2 : (k < 2 ? -1 : k - 2);
  }

  /// Whether a path may end with this arc, which must then land on (T, U).
  TRANSDUCT_ANYWHERE bool may_end(Arc last) const { return last.labels == 0 || label_takes_frame; }
};

/// The variant of options that `check_variant` has passed.
inline Variant variant_of(const RnntOptions& options, bool windowed) {
  Variant variant{.label_weight = 1 + options.fastemit_lambda,
                  .delay_penalty = options.delay_penalty,
                  .sigma = options.sigma,
                  .label_takes_frame = options.topology != Topology::regular,
                  .label_pays_blank = options.topology == Topology::constrained,
                  .hat = options.hat,
                  .windowed = windowed,
                  .best_path = options.best_path,
                  .kind = Durations::none,
                  .duration_count = 0,
                  .durations = {}};
  const bool tdt = !options.durations.empty();
  for (const int64_t duration : tdt ? options.durations : options.big_blank_durations) {
    variant.kind = tdt ? Durations::tokens : Durations::big_blanks;
    variant.durations[variant.duration_count] = static_cast<int32_t>(duration);
    ++variant.duration_count;
  }
  if (tdt && options.ignore_durations) {
    variant.kind = Durations::ignored;
    variant.sigma = 0;
  }
  return variant;
}

}  // namespace transduct::detail
