// What the fused joiner's forward leaves for its backward.
#pragma once

#include "joint/problem.hpp"
#include "lattice/workspace.hpp"

namespace transduct::detail {

struct JointHeader {
  int64_t listed;  // The length of `list`.
  std::uint64_t seed;
  std::uint64_t layout_checksum;  // The problem's, once forward has left what backward needs.
  int64_t nan_utterances;         // If there are any, the output layer's gradients are NaN.
};

/// A cell is known by its row in padded [B, T, U+1] order.
struct JointWorkspace {
  JointHeader* header;
  void* for_utterances;  // The lattices' workspace, but for its planes, which lie in the scratch.
  /// Reals: each cell's reduced row, and then its gradient. `reduced_others` has only a gradient.
  void* reduced;
  // Reals: the sum of exp over a cell's other logits is exp(others_largest) * (1 + others_rest).
  // With no such logits, `others_rest` is -1.
  void* others_largest;
  void* others_rest;
  int32_t* thresholds;  // [B]: the lowest bin whose cells are kept. See selection.hpp.
  int32_t* counts;      // [B]: cells in the list.
  int32_t* list;        // In order: the cells that forward computes, and then those kept.
  int32_t* positions;   // On CUDA, for each cell: where it is in the list, or -1.
};

/// The size of the arrays of `carve_workspace`.
inline WorkspaceFormula joint_formula(const Variant& variant, bool float64, bool cuda) {
  const int64_t real = float64 ? sizeof(double) : sizeof(float), integer = sizeof(int32_t);
  WorkspaceFormula formula = lattice_formula(variant);
  formula.fixed += sizeof(JointHeader);
  formula.per_utterance += 2 * integer;
  formula.per_cell =
      (reduced_durations + variant.duration_count + 2) * real + (cuda ? 2 : 1) * integer;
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
  w.reduced = carver.take<std::byte>(p.rows * p.reduced_width() * p.real_size());
  w.others_largest = carver.take<std::byte>(p.rows * p.real_size());
  w.others_rest = carver.take<std::byte>(p.rows * p.real_size());
  w.thresholds = carver.take<int32_t>(p.batch);
  w.counts = carver.take<int32_t>(p.batch);
  w.list = carver.take<int32_t>(p.rows);
  w.positions = carver.take<int32_t>(p.device.is_cuda() ? p.rows : 0);
  return w;
}

}  // namespace transduct::detail
