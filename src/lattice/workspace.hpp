// The parts of the caller's workspace.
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
  int32_t spoiled = 0;  // Set by any task of the scores that meets NaN or +inf.

  /// Where cell (t, u) is in the arrays that are in row order, and in those in lattice order.
  TRANSDUCT_ANYWHERE int64_t cell(int32_t t, int32_t u) const {
    return first_cell + int64_t{t} * lattice.width() + u;
  }
  TRANSDUCT_ANYWHERE int64_t slot(int32_t t, int32_t u) const {
    return first_cell + lattice.slot(t, u);
  }

  /// Whether the gradient of one of its rows is NaN.
  TRANSDUCT_ANYWHERE bool is_lost(bool is_cell) const {
    return state == State::invalid || (state == State::not_finite && is_cell);
  }
};

/// Every utterance of a packed batch whose lengths are bad or don't add up, so that no row can be
/// told from another's. The last one owns them all.
TRANSDUCT_ANYWHERE Utterance unplaced_utterance() { return {0, 0, {0, 0}, State::invalid}; }

struct Header {
  std::uint64_t seal;  // `seal_of` the problem once forward has left what backward needs.
  Fault fault;
};

template <std::size_t count>
TRANSDUCT_ANYWHERE std::uint64_t sealed_with(std::uint64_t seal, const int64_t (&parts)[count]) {
  for (const int64_t part : parts) seal = seal * 0x9E3779B97F4A7C15U + 2 * (part + 1);
  return seal | 1U;
}

/// A number that differs between problems whose workspaces can't stand in for each other.
TRANSDUCT_ANYWHERE std::uint64_t seal_of(const Problem& p) {
  const int64_t parts[] = {p.batch,
                           p.rows,
                           p.frames,
                           p.columns,
                           p.max_labels,
                           p.label_slots,
                           p.variant.has_jumps(),
                           p.symbols,
                           p.blank,
                           static_cast<int64_t>(p.logits_dtype),
                           p.fused_log_softmax,
                           p.cells,
                           p.variant.label_takes_frame + p.variant.label_pays_blank,
                           p.variant.hat,
                           p.variant.windowed,
                           static_cast<int64_t>(p.variant.kind),
                           p.variant.duration_count};
  return sealed_with(1, parts);
}

/// The two halves of a lattice, which are summed side by side.
enum class Half { early, late };

struct Workspace {
  Header* header;
  Utterance* utterances;  // [B + 1]; the last only marks the end.
  double* wavefronts;     // [B][half][2][stride]; the CPU needs only one of each pair.
  int32_t* labels;        // [B][stride]
  int32_t* lengths;       // [2][B]: host lengths on their way to a GPU.
  // [B][stride]: the first and last frame at which an allowed path emits each label.
  int32_t* earliest;
  int32_t* latest;
  int64_t stride;  // max_labels + 2

  // The rest have an entry for each cell, in planes of `plane` entries.
  int64_t plane;
  double* arc_planes;
  double* probability_planes;
  double* sums;  // In lattice order, for a lattice with jumps.
  // In row order, of the real type: the largest logit, and the sum of exp(logit - largest)
  // without that one term, which keeps the digits of costs near zero.
  void* largest;
  void* rest;

  /// In lattice order. In turn: arc k's score, its share of the sum that it is a term of, and its
  /// posterior.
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

/// A workspace's size is linear, so that a tracing compiler can work it out from symbols.
struct WorkspaceTerms {
  int64_t fixed, per_utterance, per_label_slot, per_cell;
};

/// Each term is a multiple of 8.
inline WorkspaceTerms workspace_terms(const Variant& variant, bool float64) {
  constexpr int64_t per_column = 4 * sizeof(double) + 4 * sizeof(int32_t);
  const int64_t planes = variant.arc_count() + (variant.is_timed() ? variant.duration_count : 0) +
                         (variant.has_jumps() ? 1 : 0);
  return {sizeof(Header) + sizeof(Utterance),
          sizeof(Utterance) + 2 * sizeof(int32_t) + 2 * per_column, per_column,
          8 * planes + (float64 ? 16 : 8)};
}

/// The sizes of a workspace's two parts.
inline int64_t utterance_bytes(const Problem& p) {
  const WorkspaceTerms terms = workspace_terms(p.variant, false);
  return terms.fixed + p.batch * (terms.per_utterance + p.label_slots * terms.per_label_slot);
}
inline int64_t cell_bytes(const Problem& p) {
  return p.cells * workspace_terms(p.variant, p.logits_dtype == DType::float64).per_cell;
}

inline std::size_t workspace_size(const Problem& p) { return utterance_bytes(p) + cell_bytes(p); }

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
  w.sums = large.take<double>(variant.has_jumps() ? p.cells : 0);
  w.largest = large.take<std::byte>(p.cells * p.real_size());
  w.rest = large.take<std::byte>(p.cells * p.real_size());
  return w;
}

}  // namespace transduct::detail
