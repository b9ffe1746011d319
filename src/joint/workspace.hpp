// What the fused joiner's forward leaves for its backward.
#pragma once

#include "joint/problem.hpp"
#include "lattice/workspace.hpp"

namespace transduct::detail {

struct JointHeader {
  int64_t listed;       // The length of `list`.
  int64_t exact_cells;  // Those that have been normalised over the whole vocabulary.
  std::uint64_t seed;
  std::uint64_t layout_checksum;  // The problem's, once forward has left what backward needs.
  int64_t nan_utterances;         // If there are any, the output layer's gradients are NaN.
};

/// Where forward stands with one utterance.
struct Progress {
  int32_t first, count;    // Its part of the list.
  int32_t threshold;       // The lowest bin whose cells are to be listed next. See selection.hpp.
  int32_t shortlist_size;  // 0 once all its cells are exact, or are about to be made so.
  int32_t bounded;         // While it has a shortlist: its cells that are not exact.
  double gradient_error;   // A bound, in the L1 norm, on what its bounded cells cause.
};

/// In `JointWorkspace::statuses`: the cell has been normalised over the whole vocabulary.
inline constexpr std::int16_t exact_cell = -1;

/// A cell is known by its row in padded [B, T, U+1] order.
struct JointWorkspace {
  JointHeader* header;
  void* for_utterances;  // The lattices' workspace, but for its planes, which lie in the scratch.
  Progress* progress;    // [B]
  /// Reals: each cell's reduced row, and then its gradient. `reduced_others` has only a gradient.
  void* reduced;
  // Reals: the sum of exp over a cell's other logits is exp(others_largest) * (1 + others_rest).
  // With no such logits, `others_rest` is -1.
  void* others_largest;
  void* others_rest;
  int32_t* shortlists;     // [B][longest_shortlist]: blank, the durations, the distinct labels.
  int32_t* label_places;   // [B][max_labels + 1]: where each label is in its utterance's shortlist.
  int32_t* list;           // In order: the cells of the pass at hand, and at last backward's.
  int32_t* positions;      // On CUDA, for each cell: where it is in backward's list, or -1.
  std::int16_t* statuses;  // For each cell: `exact_cell`, or the bin of its occupancy, which is 0
                           // until assessed.
};

/// The size of the arrays of `carve_workspace`.
inline WorkspaceFormula joint_formula(const Variant& variant, bool float64, bool cuda) {
  const int64_t real = float64 ? sizeof(double) : sizeof(float), integer = sizeof(int32_t);
  WorkspaceFormula formula = lattice_formula(variant);
  formula.fixed += sizeof(JointHeader);
  formula.per_utterance += int64_t{sizeof(Progress)} + (2 + variant.duration_count) * integer;
  formula.per_label_slot += 2 * integer;
  formula.per_cell = (reduced_durations + variant.duration_count + 2) * real +
                     (cuda ? 2 : 1) * integer + int64_t{sizeof(std::int16_t)};
  return formula;
}

inline std::size_t workspace_size(const JointProblem& p) {
  return joint_formula(p.variant, p.is_float64(), p.device.is_cuda())
      .bytes(p.batch, p.label_slots, p.rows);
}

inline JointWorkspace carve_workspace(const JointProblem& p, void* memory) {
  Carver carver(memory);
  JointWorkspace w{};
  w.header = carver.take<JointHeader>(1);
  w.for_utterances = carver.take<std::byte>(utterance_bytes(p));
  w.progress = carver.take<Progress>(p.batch);
  w.reduced = carver.take<std::byte>(p.rows * p.reduced_width() * p.real_size());
  w.others_largest = carver.take<std::byte>(p.rows * p.real_size());
  w.others_rest = carver.take<std::byte>(p.rows * p.real_size());
  w.shortlists = carver.take<int32_t>(p.batch * p.longest_shortlist());
  w.label_places = carver.take<int32_t>(p.batch * (p.max_labels + 1));
  w.list = carver.take<int32_t>(p.rows);
  w.positions = carver.take<int32_t>(p.device.is_cuda() ? p.rows : 0);
  w.statuses = carver.take<std::int16_t>(p.rows);
  return w;
}

}  // namespace transduct::detail
