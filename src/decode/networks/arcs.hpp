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
  int32_t logit;     // The arc's index among TDT's durations or the big blanks, or -1 if none.
};

/// Which arcs a model has, and which of its tokens are blanks.
struct ArcRules {
  /// `outputs` is the number of rows of the output layer. Throws if the model's settings are wrong.
  ArcRules(const DecoderModel& model, int64_t outputs);

  /// The number of TDT's durations, whose logits follow those of the tokens.
  int32_t durations() const {
    return variant.kind == Durations::tokens ? variant.duration_count : 0;
  }
  /// The number of blank tokens: the ordinary one, and a multi-blank model's big blanks. Big blank
  /// j is the token `blank - 1 - j`.
  int32_t blanks() const { return 1 + variant.duration_count - durations(); }

  bool is_label(int64_t token) const {
    return token >= 0 && token < tokens && (token > blank || token <= blank - blanks());
  }

  /// Whether a search may take an arc that leaves `remaining` frames: either the arc is one that
  /// may end a path, or a blank still fits after it. This does not promise a path to the end. If
  /// TDT's durations lack 1, it can be that no sum of them equals `remaining`.
  bool may_land(int64_t remaining, bool by_label) const {
    return remaining == 0 ? variant.may_end({1, by_label ? 1 : 0}) : remaining >= shortest_blank;
  }

  Variant variant;
  int32_t tokens;  // The number of labels and blanks. TDT's durations are not tokens.
  int32_t blank;   // The token of the ordinary blank.
  // Under TDT both are in the order of the durations, and no blank has the duration 0. Otherwise
  // there is one label arc, and `blank_arcs[j]` is the arc of the token `blank - j`.
  std::vector<ArcKind> blank_arcs, label_arcs;
  int32_t shortest_blank, shortest_label;  // The least duration in each of those two lists.
  /// `may_land` holds for every arc of a cell that has at least this many frames from it on.
  int32_t reach;
};

}  // namespace transduct::detail::decode
