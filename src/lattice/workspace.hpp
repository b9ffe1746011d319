// The memory in which a batch of lattices is summed, and which keeps the result for backward.
#pragma once

#include <cstddef>

#include "kernels/carver.hpp"
#include "lattice/fault.hpp"
#include "lattice/lattice.hpp"

namespace transduct::detail {

enum class State : int32_t {
  ordinary,
  no_path,     // Costs +inf; its gradient is zero.
  not_finite,  // A cell holds NaN or +inf. The loss and the cells' gradient are NaN.
  invalid,     // A bad length or label went unvalidated. The loss and all its rows are NaN.
};

struct Utterance {
  int64_t first_row;   // It owns the logits' rows from here to the next utterance's.
  int64_t first_cell;  // Its place in the arrays that have an entry for each cell.
  Lattice lattice;
  State state;
  int32_t saw_not_finite = 0;  // Set by whichever task finds NaN or +inf among its logits.

  /// Where cell (t, u) is in the arrays that are in *row order*, which is that of the logits, and
  /// in those that are in *lattice order*, which `Lattice` describes.
  TRANSDUCT_ANYWHERE int64_t cell(int32_t t, int32_t u) const {
    return first_cell + int64_t{t} * lattice.width() + u;
  }
  TRANSDUCT_ANYWHERE int64_t slot(int32_t t, int32_t u) const {
    return first_cell + lattice.slot(t, u);
  }

  /// Whether the gradient of one of its rows is NaN. `is_cell` is false for a row of padding.
  TRANSDUCT_ANYWHERE bool gradient_is_nan(bool is_cell) const {
    return state == State::invalid || (state == State::not_finite && is_cell);
  }
};

/// Stands for each utterance of a packed batch whose lengths are bad or don't add up to its rows.
/// All then start at row 0, so the last of them owns every row and makes its gradient NaN.
TRANSDUCT_ANYWHERE Utterance unplaced_utterance() { return {0, 0, {0, 0}, State::invalid}; }

struct Header {
  std::uint64_t layout_checksum;  // The problem's, once forward has left what backward needs.
  Fault fault;                    // On CUDA: the first bad integer, for the host to read.
};

/// The levels before and after `Lattice::middle`, which are summed side by side.
enum class Half { early, late };

struct Workspace {
  Header* header;
  Utterance* utterances;  // [B + 1]; the last only marks the end.
  double* wavefronts;     // [B][half][2][stride]: a level's sums and, on CUDA, the next level's.
  int32_t* labels;        // [B][stride]
  int32_t* lengths;       // [2][B]: host lengths on their way to a GPU.
  // [B][stride]: the first and last frame at which an allowed path emits each label.
  int32_t* earliest;
  int32_t* latest;
  int64_t stride;  // max_labels + 2

  // The rest are planes: arrays of `plane` entries, one for each cell of the batch.
  int64_t plane;
  double* arc_planes;
  double* probability_planes;
  double* sums;  // In lattice order: each cell's sum of paths, if the variant `has_general_arcs`.

  /// The plane of arc k, in lattice order. It first holds the arc's score. Summing replaces that by
  /// the arc's share of the sum that it is a term of, and spreading by the arc's posterior.
  TRANSDUCT_ANYWHERE double* arcs(int32_t k) const { return arc_planes + k * plane; }
  /// In row order: the softmax at `duration_column(j)`.
  TRANSDUCT_ANYWHERE double* probabilities(int32_t j) const {
    return probability_planes + j * plane;
  }

  TRANSDUCT_ANYWHERE double* wavefront(int64_t b, Half half) const {
    return wavefronts + (2 * b + (half == Half::late ? 1 : 0)) * 2 * stride;
  }
  TRANSDUCT_ANYWHERE int32_t* labels_of(int64_t b) const { return labels + b * stride; }
};

/// The size of the arrays of `carve_workspace`. Each term is a multiple of 8.
inline WorkspaceFormula lattice_formula(const Variant& variant) {
  // Four wavefronts; `labels`, `earliest` and `latest`; and one more integer, for alignment.
  constexpr int64_t per_column = 4 * sizeof(double) + 4 * sizeof(int32_t);
  const int64_t planes = variant.arc_count() + (variant.is_timed() ? variant.duration_count : 0) +
                         (variant.has_general_arcs() ? 1 : 0);
  return {.fixed = sizeof(Header) + sizeof(Utterance),
          .per_utterance = sizeof(Utterance) + 2 * sizeof(int32_t) + 2 * per_column,
          .per_label_slot = per_column,
          .per_cell = planes * int64_t{sizeof(double)}};
}

/// The sizes of a workspace's two parts: all but the planes, and the planes.
inline int64_t utterance_bytes(const Problem& p) {
  return lattice_formula(p.variant).bytes(p.batch, p.label_slots, 0);
}
inline int64_t cell_bytes(const Problem& p) {
  return p.cells * lattice_formula(p.variant).per_cell;
}

inline Workspace carve_workspace(const Problem& p, void* for_utterances, void* for_cells) {
  Workspace w{};
  w.stride = p.max_labels + 2;
  Carver small(for_utterances);
  w.header = small.take<Header>(1);
  w.utterances = small.take<Utterance>(p.batch + 1);
  w.wavefronts = small.take<double>(4 * p.batch * w.stride);
  w.labels = small.take<int32_t>(p.batch * w.stride);
  w.lengths = small.take<int32_t>(2 * p.batch);
  w.earliest = small.take<int32_t>(p.batch * w.stride);
  w.latest = small.take<int32_t>(p.batch * w.stride);

  const Variant& variant = p.variant;
  Carver large(for_cells);
  w.plane = p.cells;
  w.arc_planes = large.take<double>(variant.arc_count() * p.cells);
  w.probability_planes =
      large.take<double>(variant.is_timed() ? variant.duration_count * p.cells : 0);
  w.sums = large.take<double>(variant.has_general_arcs() ? p.cells : 0);
  return w;
}

}  // namespace transduct::detail
