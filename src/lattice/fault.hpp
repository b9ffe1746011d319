// The checks of lengths, labels and windows, which run in stream order on every back end.
#pragma once

#include "lattice/problem.hpp"

namespace transduct::detail {

/// A bad length, label or window.
struct Fault {
  enum Kind : int32_t { none, logit_length, target_length, label, window, row_count };
  Kind kind;
  int32_t utterance;
  int64_t position;
  int64_t value;
  int64_t last = 0;  // Of a window, whose first frame is `value`.
};

TRANSDUCT_ANYWHERE Fault check_lengths(const Problem& problem, int32_t utterance) {
  const int64_t frames = problem.logit_lengths.at(utterance);
  const int64_t labels = problem.target_lengths.at(utterance);
  if (frames < 0 || frames > problem.frames) return {Fault::logit_length, utterance, 0, frames};
  if (labels < 0 || labels > problem.max_labels) {
    return {Fault::target_length, utterance, 0, labels};
  }
  return {};
}

TRANSDUCT_ANYWHERE bool is_valid_label(const Problem& problem, int64_t label) {
  const bool multi_blank = problem.variant.kind == Durations::big_blanks;
  if (multi_blank && label < problem.blank &&
      label >= problem.blank - problem.variant.duration_count) {
    return false;
  }
  return label >= 0 && label < problem.tokens &&
         (label != problem.blank || problem.allow_blank_label);
}

/// Checks a label and its window.
TRANSDUCT_ANYWHERE Fault check_label(const Problem& problem, int32_t utterance, int64_t position) {
  const int64_t label = problem.targets.at(utterance, position);
  if (!is_valid_label(problem, label)) return {Fault::label, utterance, position, label};
  if (!problem.variant.windowed) return {};
  const int64_t first = problem.first_frames.at(utterance, position);
  const int64_t last = problem.last_frames.at(utterance, position);
  return first > last ? Fault{Fault::window, utterance, position, first, last} : Fault{};
}

/// An utterance's cells, capped so that the sum over any batch can't overflow.
TRANSDUCT_ANYWHERE int64_t capped_cells(int64_t cells) {
  return cells < 2 * max_rows ? cells : 2 * max_rows;
}

/// Throws the error that names the argument, the utterance and the value.
[[noreturn]] void throw_fault(const Problem& problem, const Fault& fault);

/// Throws the first fault, if there is one. The integers are on the host.
void check_integers(const Problem& problem);

}  // namespace transduct::detail
