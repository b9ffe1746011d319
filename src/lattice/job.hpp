// One run of a plan, as a back end receives it.
#pragma once

#include <cfloat>

#include "lattice/workspace.hpp"
#include "transduct/stream.hpp"

namespace transduct::detail {

struct Phases {
  bool forward = false;     // Run the scores and the lattice.
  bool posteriors = false;  // Leave what the gradient needs.
  bool backward = false;    // Run the gradient.
};

/// Row-major [B, frames, columns, 2] reals: the posteriors of each cell's blanks and of its labels.
struct PosteriorsOut {
  void* data = nullptr;
  int32_t frames = 0, columns = 0;
};

struct Job {
  Problem problem;
  Phases phases;
  Workspace workspace{};
  const void* logits = nullptr;
  void* loss = nullptr;
  void* gradient = nullptr;
  const void* upstream = nullptr;
  PosteriorsOut posteriors{};  // Written, if it has data, from what forward left.

  /// The utterance that owns a row of the logits.
  TRANSDUCT_ANYWHERE int64_t owner_of(int64_t row) const {
    int64_t low = 0, high = problem.batch;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (workspace.utterances[middle].first_row <= row ? low : high) = middle;
    }
    return low;
  }

  /// The rows that a frame of an utterance has in the logits, padding included.
  TRANSDUCT_ANYWHERE int32_t rows_per_frame(const Utterance& utterance) const {
    return problem.packed ? utterance.lattice.width() : problem.columns;
  }

  /// The column of a frame's first row.
  TRANSDUCT_ANYWHERE int32_t first_column(int64_t b, int32_t t) const {
    if (!problem.pruned) return 0;
    const int64_t start = problem.starts.at(b, t);
    return static_cast<int32_t>(start < -max_extent || start > max_extent ? -max_extent : start);
  }

  /// With windows: the first and the last frame at which an allowed path uses a column's logits.
  TRANSDUCT_ANYWHERE int32_t first_frame(int64_t b, int32_t u) const {
    const bool waits = problem.variant.label_takes_frame && !problem.variant.label_pays_blank;
    return u == 0 ? 0 : workspace.earliest[b * workspace.stride + u - 1] + (waits ? 1 : 0);
  }
  TRANSDUCT_ANYWHERE int32_t last_frame(int64_t b, int32_t u) const {
    return workspace.latest[b * workspace.stride + u];
  }

  /// Whether (t, u) is in an utterance's lattice and, with windows, on an allowed path.
  TRANSDUCT_ANYWHERE bool is_cell(int64_t b, int32_t t, int32_t u) const {
    const Lattice lattice = workspace.utterances[b].lattice;
    if (t >= lattice.frames || u < 0 || u > lattice.labels) return false;
    return !problem.variant.windowed || (first_frame(b, u) <= t && t <= last_frame(b, u));
  }

  /// Where row `row`, which is row u of frame t of utterance b, starts in a tensor.
  TRANSDUCT_ANYWHERE int64_t offset_of(const Strides& strides, int64_t row, int64_t b, int64_t t,
                                       int64_t u) const {
    return problem.packed ? row * strides.label
                          : b * strides.utterance + t * strides.frame + u * strides.label;
  }

  /// The state of an ordinary utterance once its paths' log-probability is known. A cost that
  /// overflows the loss's dtype, as masks of the lowest finite number do, counts as no path.
  TRANSDUCT_ANYWHERE State state_after_sums(double log_probability) const {
    const double most = problem.logits_dtype == DType::float64 ? DBL_MAX : FLT_MAX;
    if (log_probability < -most) return State::no_path;
    return log_probability < infinity ? State::ordinary : State::not_finite;
  }

  /// Writes an utterance's loss, from its state and, if that is ordinary, from `cost`.
  TRANSDUCT_ANYWHERE void write_loss(int64_t b, State state, double cost) const {
    // Rounding may lift a probability above 1, which only a bonus or a shared arc truly can.
    const bool bonus = problem.variant.delay_penalty != 0 || problem.variant.sigma < 0;
    if (cost < 0 && problem.fused_log_softmax && !problem.allow_blank_label && !bonus) cost = 0;
    if (state == State::no_path) cost = problem.zero_infinity ? 0 : infinity;
    if (state == State::not_finite || state == State::invalid) cost = not_a_number;
    if (problem.logits_dtype == DType::float64) {
      static_cast<double*>(loss)[b] = cost;
    } else {
      static_cast<float*>(loss)[b] = static_cast<float>(cost);
    }
  }
};

/// An utterance from its lengths, not yet placed. It is invalid if they are.
TRANSDUCT_ANYWHERE Utterance measure_utterance(const Problem& p, int32_t b) {
  if (check_lengths(p, b).kind != Fault::none) return unplaced_utterance();
  const Lattice lattice{static_cast<int32_t>(p.logit_lengths.at(b)),
                        static_cast<int32_t>(p.target_lengths.at(b))};
  return {0, 0, lattice,
          lattice.frames == 0 && lattice.labels > 0 ? State::no_path : State::ordinary};
}

/// Places an utterance after `cells` cells, and returns the count after it.
TRANSDUCT_ANYWHERE int64_t place_utterance(const Problem& p, int64_t b, int64_t cells,
                                           Utterance& utterance) {
  utterance.first_row = p.packed ? cells : b * p.frames * p.columns;
  utterance.first_cell = cells;
  return cells + capped_cells(utterance.lattice.cells());
}

/// Narrows a placed utterance's windows to the frames that the other labels' leave free. The
/// windows may already lie in `earliest` and `latest`. If one closes, the utterance has no path.
TRANSDUCT_ANYWHERE void narrow_windows(const Job& job, int64_t b) {
  const Problem& p = job.problem;
  Utterance& utterance = job.workspace.utterances[b];
  const int32_t frames = utterance.lattice.frames, labels = utterance.lattice.labels;
  const int32_t gap = p.variant.label_takes_frame ? 1 : 0;
  int32_t* earliest = job.workspace.earliest + b * job.workspace.stride;
  int32_t* latest = job.workspace.latest + b * job.workspace.stride;
  for (int32_t u = 0, from = 0; u < labels; from = earliest[u++] + gap) {
    const int64_t first = p.first_frames.at(b, u);
    earliest[u] = static_cast<int32_t>(first < from ? from : (first < frames ? first : frames));
  }
  latest[labels] = frames - 1;
  for (int32_t u = labels - 1, to = frames - 1; u >= 0; to = latest[u--] - gap) {
    const int64_t last = p.last_frames.at(b, u);
    latest[u] = static_cast<int32_t>(last > to ? to : (last < 0 ? -1 : last));
    if (earliest[u] > latest[u] && utterance.state == State::ordinary) {
      utterance.state = State::no_path;
    }
  }
}

/// The state of an utterance once its logits have been read.
TRANSDUCT_ANYWHERE State state_after_scores(const Utterance& utterance) {
  return utterance.spoiled != 0 ? State::not_finite : utterance.state;
}

/// Whether an utterance's lattice is to be summed, once its logits have been read.
TRANSDUCT_ANYWHERE bool has_paths(const Utterance& utterance) {
  return state_after_scores(utterance) == State::ordinary && utterance.lattice.frames > 0;
}

/// A row is *split* when its two arcs share nearly all its probability: the lesser arc's term is
/// above `split_floor`, and `rest` is below `split_ratio` times that term. What leaks to other
/// symbols is then all that a cost near zero is made of, and a float sum would round it away, so
/// such a row is summed again without its arcs.
inline constexpr float split_floor = 1e-6F, split_ratio = 1.01F;

namespace cpu {
void submit(const Job& job, const Stream& stream);
}
namespace cuda {
void submit(const Job& job, const Stream& stream);
}

}  // namespace transduct::detail
