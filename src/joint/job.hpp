// One run of a fused plan, as a back end receives it.
#pragma once

#include "joint/workspace.hpp"
#include "lattice/job.hpp"

namespace transduct::detail {

struct JointCell {
  int32_t b, t, u;
};

/// Symbols [first, first + count).
struct SymbolBlock {
  int32_t first, count;

  TRANSDUCT_ANYWHERE bool holds(int32_t symbol) const {
    return symbol >= first && symbol < first + count;
  }
};

struct JointGradients {
  void *encoder, *predictor, *weight, *bias;  // Null if not wanted.

  TRANSDUCT_ANYWHERE bool of_inputs() const { return encoder != nullptr || predictor != nullptr; }
};

struct JointJob {
  JointProblem problem;
  Phases phases;
  JointWorkspace workspace{};
  Workspace lattices{};  // The reduced problem's. Its cells lie in the scratch, as the tiles do.
  void* scratch = nullptr;
  void* loss = nullptr;
  JointGradients gradients{};
  const void* upstream = nullptr;
  std::uint64_t seed = 0;
  const std::uint64_t* seed_offset = nullptr;

  /// The plain loss of the reduced rows, whose gradient takes their place.
  Job reduced_job() const {
    return {problem.reduced,  {true, phases.posteriors, false}, lattices, workspace.reduced, loss,
            workspace.reduced};
  }

  /// The same in the whole vocabulary, to check the labels against.
  Job checking_job() const {
    Job job = reduced_job();
    job.problem.tokens = problem.tokens;
    job.problem.blank = problem.blank;
    return job;
  }

  /// Moves a checked label to our workspace, and leaves the reduced problem its own.
  TRANSDUCT_ANYWHERE void reduce_label(int64_t b, int32_t u) const {
    int32_t& label = lattices.labels_of(b)[u];
    workspace.labels[b * lattices.stride + u] = label;
    label = label == problem.blank ? reduced_blank : reduced_label;
  }

  TRANSDUCT_ANYWHERE JointCell cell_of(int32_t row) const {
    const int32_t frame = row / problem.reduced.columns;
    return {frame / problem.reduced.frames, frame % problem.reduced.frames,
            row % problem.reduced.columns};
  }

  /// Blank in the last column, which has no label arc.
  TRANSDUCT_ANYWHERE int32_t label_of(JointCell cell) const {
    return workspace.labels[cell.b * lattices.stride + cell.u];
  }

  template <class Real>
  TRANSDUCT_ANYWHERE Real* reduced_row(int32_t row) const {
    return static_cast<Real*>(workspace.reduced) + int64_t{row} * problem.reduced.symbols;
  }

  /// The gradient at a symbol that has a column of the reduced row to itself, before `upstream`.
  template <class Real>
  TRANSDUCT_ANYWHERE Real own_gradient(int32_t row, int32_t column) const {
    const Real value = reduced_row<Real>(row)[column], clamp = static_cast<Real>(problem.clamp);
    if (column >= reduced_durations) return value;
    return value > clamp ? clamp : (value < -clamp ? -clamp : value);
  }

  template <class Real>
  TRANSDUCT_ANYWHERE Real upstream_of(int64_t b) const {
    return upstream ? static_cast<const Real*>(upstream)[b] : 1;
  }

  /// Whether a row of the gradient of `encoder_out`, or else of `predictor_out`, is NaN.
  TRANSDUCT_ANYWHERE bool is_lost(bool of_encoder, int64_t b, int64_t row) const {
    const Utterance& utterance = lattices.utterances[b];
    return utterance.is_lost(row <
                             (of_encoder ? utterance.lattice.frames : utterance.lattice.width()));
  }

  /// Calls `visit(block)` for each block of symbols.
  template <class Visit>
  void for_each_block(const Visit& visit) const {
    const int32_t size = problem.tiling.block;
    for (int32_t first = 0; first < problem.symbols; first += size) {
      visit(SymbolBlock{first, problem.symbols - first < size ? problem.symbols - first : size});
    }
  }
};

namespace cpu {
void submit(const JointJob& job, const Stream& stream);
}
namespace cuda {
void submit(const JointJob& job, const Stream& stream);
}

}  // namespace transduct::detail
