// What planning leaves for the fused joiner's kernels on every back end.
//
// The loss sees a cell's logits only through a few numbers: those of blank, of the label and of the
// durations, and the sum of exp over all the *others*. These form the cell's *reduced* row, from
// which its arcs are scored, whatever the variant. The reduced row's gradient is the logits', but
// for the others', which share their one entry by softmax.
#pragma once

#include "lattice/problem.hpp"
#include "transduct/joint.hpp"

namespace transduct::detail {

/// The most cells of a batch, padding included, so that lists of them hold 32-bit numbers.
inline constexpr int64_t max_joint_cells = INT32_MAX;
inline constexpr int64_t max_hidden = int64_t{1} << 20;

/// The columns of a reduced row. TDT's durations follow.
enum Reduced : int32_t { reduced_blank, reduced_label, reduced_others, reduced_durations };

/// How a back end cuts the work. The symbols go in blocks and the cells in groups, so that the
/// tiles' memory grows with neither.
struct JointTiling {
  int32_t block;  // Symbols.
  int32_t tile;   // Cells that go through a product together. On CUDA it is the group.
  int32_t group;  // Cells between two updates of the gradients: a multiple of `tile`.
  int32_t workers;
  int32_t unit;  // `block` is a multiple of this.
};

/// The lattices of the padded logits that the joiner would make, and how it makes them.
struct JointProblem : Problem {
  int32_t hidden;
  Operand encoder, predictor, weight, bias;  // Their `data` is set for each run.
  bool has_bias, allow_tf32;
  DType product_dtype;
  Activation activation;
  double negative_slope, tolerance;
  bool may_shortlist;        // Whether forward tries the method of shortlist.hpp.
  bool weighs_shortlist;     // Whether the costs of shortlist_cost.hpp have a say in that.
  std::uint32_t drop_below;  // Dropout drops an activation whose 32-bit draw is below this,
  double keep_scale;         // and multiplies the others by this.
  JointTiling tiling;
  int64_t scratch_size;

  TRANSDUCT_ANYWHERE int32_t rows_per_utterance() const { return frames * columns; }
  TRANSDUCT_ANYWHERE int32_t reduced_width() const {
    return reduced_durations + variant.duration_count;
  }
  TRANSDUCT_ANYWHERE int32_t longest_shortlist() const {
    return 1 + variant.duration_count + max_labels;
  }
};

/// The size of equal blocks of at most about `most` symbols, as a multiple of `unit`.
inline int32_t even_block(int32_t symbols, int32_t most, int32_t unit) {
  return static_cast<int32_t>(round_up(divide_up(symbols, divide_up(symbols, most)), unit));
}

// Each back end chooses its tiling, and says how much scratch the problem's tiling takes.
namespace cpu {
JointTiling choose_tiling(const JointProblem& problem, int threads);
int64_t tile_bytes(const JointProblem& problem);
}  // namespace cpu
namespace cuda {
JointTiling choose_tiling(const JointProblem& problem);
int64_t tile_bytes(const JointProblem& problem);
}  // namespace cuda

}  // namespace transduct::detail
