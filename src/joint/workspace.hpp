// What the fused joiner's forward leaves for its backward.
#pragma once

#include "joint/problem.hpp"
#include "lattice/workspace.hpp"

namespace transduct::detail {

struct JointHeader {
  int64_t listed;  // The length of `list`.
  std::uint64_t seed;
  std::uint64_t seal;  // `seal_of` the problem once forward has left what backward needs.
  int64_t lost;        // Not 0 if some utterance's loss is NaN.
};

inline std::uint64_t seal_of(const JointProblem& p) {
  const int64_t parts[] = {p.hidden,
                           p.symbols,
                           p.blank,
                           static_cast<int64_t>(p.product_dtype),
                           static_cast<int64_t>(p.activation),
                           p.drop_below};
  return sealed_with(seal_of(p.reduced), parts);
}

/// A cell is known by its row in padded [B, T, U+1] order.
struct JointWorkspace {
  JointHeader* header;
  void* for_utterances;  // That part of the reduced problem's workspace.
  void* reduced;         // Reals: each cell's reduced row, and then its gradient.
  void* others;          // Reals: each cell's `reduced_others` logit.
  int32_t* labels;       // [B][max_labels + 2], as symbols of the whole vocabulary.
  int32_t* thresholds;   // [B]: the lowest bin whose cells are kept.
  int32_t* counts;       // [B]: cells in the list.
  int32_t* list;         // In order: the cells that forward computes, and then those kept.
  int32_t* positions;    // On CUDA, for each cell: where it is in the list, or -1.
};

inline WorkspaceTerms joint_workspace_terms(const Variant& variant, bool float64, bool cuda) {
  const WorkspaceTerms plain = workspace_terms(variant, float64);
  const int64_t reals = reduced_durations + variant.duration_count + 1;
  return {plain.fixed + int64_t{sizeof(JointHeader)}, plain.per_utterance + 16,
          plain.per_label_slot + 4, reals * (float64 ? 8 : 4) + (cuda ? 8 : 4)};
}

inline std::size_t workspace_size(const JointProblem& joint) {
  const Problem& p = joint.reduced;
  const auto terms = joint_workspace_terms(p.variant, joint.is_float64(), p.device.is_cuda());
  return terms.fixed + p.batch * (terms.per_utterance + p.label_slots * terms.per_label_slot) +
         p.rows * terms.per_cell;
}

inline JointWorkspace carve_workspace(const JointProblem& joint, void* memory) {
  const Problem& p = joint.reduced;
  Carver carver(memory);
  return {carver.take<JointHeader>(1),
          carver.take<std::byte>(utterance_bytes(p)),
          carver.take<std::byte>(p.rows * p.symbols * p.real_size()),
          carver.take<std::byte>(p.rows * p.real_size()),
          carver.take<int32_t>(p.batch * (p.max_labels + 2)),
          carver.take<int32_t>(p.batch),
          carver.take<int32_t>(p.batch),
          carver.take<int32_t>(p.rows),
          carver.take<int32_t>(p.device.is_cuda() ? p.rows : 0)};
}

}  // namespace transduct::detail
