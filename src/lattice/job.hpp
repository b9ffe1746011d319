// One run over a batch of lattices: the problem, bound to memory.
#pragma once

#include <cfloat>

#include "lattice/workspace.hpp"
#include "transduct/stream.hpp"

namespace transduct::detail {

struct Phases {
  bool forward = false;     // Score the arcs, sum the paths and write the costs.
  bool posteriors = false;  // Also leave the arcs' posteriors, which backward needs.
  bool backward = false;    // Write the gradients.
};

/// The names under which profilers show the stages of every loss.
namespace stages {
inline constexpr const char* prepare = "transduct::prepare";
inline constexpr const char* scores = "transduct::scores";
inline constexpr const char* lattice = "transduct::lattice";
inline constexpr const char* gradient = "transduct::gradient";
}  // namespace stages

struct Job {
  Problem problem;
  Phases phases;
  Workspace workspace{};
  void* loss = nullptr;  // Receives [B] reals.

  /// The utterance that owns a row of the logits.
  TRANSDUCT_ANYWHERE int64_t owner_of(int64_t row) const {
    int64_t low = 0, high = problem.batch;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      const bool at_or_before = workspace.utterances[middle].first_row <= row;
      low = at_or_before ? middle : low;
      high = at_or_before ? high : middle;
    }
    return low;
  }

  /// The rows that a frame of an utterance has in the logits, padding included.
  TRANSDUCT_ANYWHERE int32_t rows_per_frame(const Utterance& utterance) const {
    return problem.packed ? utterance.lattice.width() : problem.columns;
  }

  /// The column of a frame's first row: 0, unless pruned. An entry of `range_starts` that would not
  /// fit 32 bits becomes one that does, and that also puts the frame's rows outside the lattice.
  TRANSDUCT_ANYWHERE int32_t first_column(int64_t b, int32_t t) const {
    if (!problem.pruned) return 0;
    const int64_t start = problem.range_starts.at(b, t);
    return static_cast<int32_t>(start < -max_extent || start > max_extent ? -max_extent : start);
  }

  /// With windows: the first and the last frame at which an allowed path uses a column's logits.
  TRANSDUCT_ANYWHERE int32_t first_frame(int64_t b, int32_t u) const {
    // A label that takes a frame enters the next column a frame later. Under the constrained
    // topology it still reads that column's blank at its own frame.
    const bool waits = problem.variant.label_takes_frame && !problem.variant.label_pays_blank;
    return u == 0 ? 0 : workspace.earliest[b * workspace.stride + u - 1] + (waits ? 1 : 0);
  }
  TRANSDUCT_ANYWHERE int32_t last_frame(int64_t b, int32_t u) const {
    return workspace.latest[b * workspace.stride + u];
  }

  /// (T - 1) / 2 - t, which the delay penalty multiplies.
  TRANSDUCT_ANYWHERE double earliness(int64_t b, int32_t t) const {
    return (workspace.utterances[b].lattice.frames - 1) / 2.0 - t;
  }

  /// Whether the workspace holds what a forward pass of this problem leaves for backward.
  TRANSDUCT_ANYWHERE bool has_posteriors() const {
    return workspace.header->layout_checksum == problem.layout_checksum;
  }

  /// Whether (t, u) is in an utterance's lattice and, with windows, on an allowed path.
  TRANSDUCT_ANYWHERE bool is_cell(int64_t b, int32_t t, int32_t u) const {
    const Lattice lattice = workspace.utterances[b].lattice;
    if (t >= lattice.frames || u < 0 || u > lattice.labels) return false;
    return !problem.variant.windowed || (first_frame(b, u) <= t && t <= last_frame(b, u));
  }

  /// The state of an ordinary utterance once its paths' log-probability is known. A cost that
  /// overflows the loss's dtype, as masks of the lowest finite number do, counts as no path.
  TRANSDUCT_ANYWHERE State state_after_sums(double log_probability) const {
    const double most = problem.is_float64() ? DBL_MAX : FLT_MAX;
    if (log_probability < -most) return State::no_path;
    return log_probability < infinity ? State::ordinary : State::not_finite;
  }

  /// Records an utterance's final state, and writes its cost. `log_probability` counts only if the
  /// state is ordinary.
  TRANSDUCT_ANYWHERE void finish(int64_t b, State state, double log_probability) const {
    workspace.utterances[b].state = state;
    write_loss(b, state, 0 - log_probability);  // Unlike negation, this never gives -0.
  }

  /// Writes an utterance's loss, from its state and, if that is ordinary, from `cost`.
  TRANSDUCT_ANYWHERE void write_loss(int64_t b, State state, double cost) const {
    // A negative cost is a rounding error, unless the scores are not normalised: they have a bonus,
    // are the caller's own log-probabilities, or count blank twice because it is also a label.
    if (cost < 0 && problem.fused_log_softmax && !problem.allow_blank_label &&
        !problem.variant.has_bonus())
      cost = 0;
    if (state == State::no_path) cost = problem.zero_infinity ? 0 : infinity;
    if (state == State::not_finite || state == State::invalid) cost = not_a_number;
    if (problem.is_float64()) {
      static_cast<double*>(loss)[b] = cost;
    } else {
      static_cast<float*>(loss)[b] = static_cast<float>(cost);
    }
  }
};

/// The state of an utterance once its logits have been read.
TRANSDUCT_ANYWHERE State state_after_scores(const Utterance& utterance) {
  return utterance.saw_not_finite != 0 ? State::not_finite : utterance.state;
}

/// Whether an utterance's lattice is to be summed, once its logits have been read.
TRANSDUCT_ANYWHERE bool has_paths(const Utterance& utterance) {
  return state_after_scores(utterance) == State::ordinary && utterance.lattice.frames > 0;
}

}  // namespace transduct::detail
