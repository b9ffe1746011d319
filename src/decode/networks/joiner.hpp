// The joiner, which scores cells. From an encoder's frame and a predictor's output it makes the
// logits, weight . activation(frame + output) + bias, and from those the arcs' log-probabilities.
//
// The output layer's rows are reordered: first the labels, each at its token's number, padded to
// whole strips (see `ThinProduct`); then the blanks; then TDT's durations. The greatest logit of a
// strip thus lets a search pass over all its labels at once.
#pragma once

#include "decode/networks/arcs.hpp"
#include "decode/networks/linear.hpp"

namespace transduct::detail::decode {

struct Label {
  int32_t token;
  double score;  // The token's log-probability in its cell.
};

/// The scores of one cell. The pointers lead into the `JoinerRows` that the cell was computed in,
/// and are valid until those rows are used again.
struct Scores {
  const float* logits;        // One for each token, and -inf for blanks.
  const float* strip_maxima;  // The greatest logit of each strip of labels.
  int64_t strips, strip_width;
  double label_offset;  // A label's logit plus this is its log-probability.
  CellArcs arcs;
  Label best_blank;            // The likeliest blank token, scored without any TDT duration.
  int32_t likeliest_duration;  // The frames that a label most likely takes.

  Label label(int64_t token) const {
    return {static_cast<int32_t>(token), logits[token] + label_offset};
  }
  /// The likeliest label, or the lowest token of several that tie. Its score is -inf if all labels
  /// are ruled out.
  Label best_label() const;

  /// Calls `visit(label)` for each label that scores above `floor`. It is a reference so that
  /// `visit` may raise it on the way.
  template <class Visit>
  void for_labels_above(const double& floor, const Visit& visit) const {
    for (int64_t strip = 0; strip < strips; ++strip) {
      if (strip_maxima[strip] + label_offset <= floor) continue;
      for (int64_t token = strip * strip_width; token < (strip + 1) * strip_width; ++token) {
        if (label(token).score > floor) visit(label(token));
      }
    }
  }
};

/// The joiner's buffers, with a row for each cell. A call reuses them from step to step.
/// `activations` is [cells, H], and the others are the `out`, `maxima` and `sums` of `ThinProduct`.
struct JoinerRows {
  std::vector<float> activations, logits, maxima, sums;
};

class Joiner {
 public:
  /// `weight` is the checked copy of `model.output.weight`.
  Joiner(const DecoderModel& model, const Weights& weight, DType weight_dtype);

  const ArcRules& rules() const { return rules_; }
  int64_t hidden() const { return hidden_; }

  /// Writes the activations of row `i`, from a frame and a predictor's output.
  void set_row(JoinerRows& rows, int64_t i, const float* frame, const float* predicted) const;
  /// Computes the logits of the first `count` rows, in one pass over the weights.
  void run(JoinerRows& rows, int64_t count) const;
  /// The scores of row `i`, after `run`. Throws if a logit is NaN or +inf, or if all the logits of
  /// a softmax are -inf.
  Scores scores(const JoinerRows& rows, int64_t i) const;

  /// A smaller joiner, whose softmax has only the blanks and these labels. In its `Scores`, a label
  /// is known by its index in `labels`, not by its token.
  Joiner restricted_to(std::span<const int32_t> labels) const;

 private:
  Joiner(const Joiner& whole, int64_t label_strips, Linear output);

  /// The output layer, with its rows in the order that the top of this file gives.
  Linear rearranged(const DecoderModel& model, const Weights& weight, DType dtype) const;

  ArcRules rules_;
  Activation activation_;
  float negative_slope_;
  int64_t hidden_, strip_width_, label_strips_;
  Linear output_;
};

}  // namespace transduct::detail::decode
