// The arcs that a search may follow. They are the arcs of the loss that trained the model, so both
// their rules and their checks come from src/lattice.
//
// A *cell* is a frame together with the tokens emitted before it. A *label* is any token but a
// blank. An arc leaves a cell by a label or by a blank, and leads some number of frames on.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/elements.hpp"
#include "lattice/variant.hpp"
#include "transduct/decoder.hpp"

namespace transduct::detail::decode {

/// log(exp(a) + exp(b))
inline double log_sum(double a, double b) {
  const double greater = std::max(a, b), lesser = std::min(a, b);
  return lesser == -infinity ? greater : greater + std::log1p(std::exp(lesser - greater));
}

struct ScoredArc {
  int32_t duration;  // In frames.
  double score;      // A log-probability.
};

/// The arcs that leave one cell, in the order of `ArcRules`. The score of an arc in `labels` leaves
/// out the log-probability of the label itself, so these arcs serve every label.
struct CellArcs {
  std::vector<ScoredArc> blanks, labels;
};

/// One of the arcs that every cell has.
struct ArcKind {
  int32_t duration;  // In frames.
  int32_t logit;     // Which of TDT's durations or of the big blanks scores the arc, or -1 if none.
};

/// Which arcs a model has, and which of its tokens are blanks.
struct ArcRules {
  /// `outputs` is the number of rows of the output layer. Throws if the model's settings are wrong.
  ArcRules(const DecoderModel& model, int64_t outputs);

  /// The number of TDT's durations, whose logits follow those of the tokens.
  int32_t durations() const {
    return variant.kind == Durations::tokens ? variant.duration_count : 0;
  }
  /// The number of blank tokens. They are `blank`, `blank - 1` and so on: the big blanks come
  /// before.
  int32_t blanks() const { return 1 + variant.duration_count - durations(); }

  bool is_label(int64_t token) const {
    return token >= 0 && token < tokens && (token > blank || token <= blank - blanks());
  }

  /// Whether a path can still reach the end after an arc that leaves `remaining` frames.
  bool may_land(int64_t remaining, bool by_label) const {
    return remaining == 0 ? variant.may_end({1, by_label ? 1 : 0}) : remaining >= shortest_blank;
  }

  Variant variant;
  int32_t tokens, blank;
  std::vector<ArcKind> blank_arcs, label_arcs;
  int32_t shortest_blank, shortest_label;  // The least duration among each of the two.
  /// `may_land` holds for every arc of a cell that has at least this many frames from it on.
  int32_t reach;
};

}  // namespace transduct::detail::decode
