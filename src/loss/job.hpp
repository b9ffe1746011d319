// The plain loss: from a tensor of logits to the arcs' scores, and from posteriors to its gradient.
#pragma once

#include "lattice/job.hpp"

namespace transduct::detail {

/// In elements. A packed tensor uses `label` between all its rows, and has 0 for the first two.
struct Strides {
  int64_t utterance, frame, label, symbol;
  friend bool operator==(const Strides&, const Strides&) = default;
};

/// Where the elements of the logits, or of their gradient, lie.
struct RowsLayout {
  DType dtype;
  Strides strides;
  Span span;
};

/// What an `RnntPlan` holds.
struct LossProblem {
  Problem lattices;
  RowsLayout logits, gradient;
};

/// One run of a plan, as a back end receives it.
struct LossJob : Job {
  RowsLayout in, out;  // Of the logits and of the gradient.
  const void* logits = nullptr;
  void* gradient = nullptr;
  const void* upstream = nullptr;
  // Reals in the workspace, one for each cell in row order: the largest logit, and the sum of
  // exp(logit - largest) without that one term, which keeps the digits of costs near zero.
  void* largest = nullptr;
  void* rest = nullptr;
  LatticeOutputs outputs{};  // Those that are set are written, after forward.

  /// Where row `row`, which is row u of frame t of utterance b, starts in a tensor.
  TRANSDUCT_ANYWHERE int64_t offset_of(const Strides& strides, int64_t row, int64_t b, int64_t t,
                                       int64_t u) const {
    return problem.packed ? row * strides.label
                          : b * strides.utterance + t * strides.frame + u * strides.label;
  }

  /// The distance between frames in a tensor, for an utterance whose frames have `rows` rows.
  int64_t frame_stride(const Strides& strides, int64_t rows) const {
    return problem.packed ? rows * strides.label : strides.frame;
  }

  /// A row whose occupancy is at most this gets a zero gradient, and is not read again. In float32
  /// it is far below the rounding error of the other rows.
  TRANSDUCT_ANYWHERE double negligible_occupancy() const {
    return problem.is_float64() ? 0 : 1e-12;
  }
};

/// A row is *split* when its two arcs share nearly all its probability: the lesser arc's term is
/// above `split_floor`, and `rest` is below `split_ratio` times that term. What leaks to other
/// symbols is then all that a cost near zero is made of, and a float sum would round it away, so
/// such a row is summed again without its arcs.
inline constexpr float split_floor = 1e-6F, split_ratio = 1.01F;

namespace cpu {
void submit(const LossJob& job, const Stream& stream, const Observer& observer);
}
namespace cuda {
void submit(const LossJob& job, const Stream& stream, const Observer& observer);
}

}  // namespace transduct::detail
