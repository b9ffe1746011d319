// What planning leaves for the fused joiner's kernels on every back end.
//
// The loss sees a cell's logits only through a few numbers: those of blank, of the label and of the
// durations, and the log of the sum of exp over all the others. These form the cell's *reduced*
// row, and the plain loss of the reduced rows is the loss, whatever the variant. Its gradient is
// the logits', but for the others', which share their one entry by softmax.
#pragma once

#include "lattice/problem.hpp"
#include "transduct/joint.hpp"

namespace transduct::detail {

/// The most cells of a batch, padding included, so that lists of them hold 32-bit numbers.
inline constexpr int64_t max_joint_cells = INT32_MAX;
inline constexpr int64_t max_hidden = int64_t{1} << 20;

/// The columns of a reduced row. TDT's durations follow.
enum Reduced : int32_t { reduced_blank, reduced_label, reduced_others, reduced_durations };

/// A batch of matrices, one matrix, or one row. Strides are in elements.
struct Operand {
  const void* data;
  DType dtype;
  int64_t batch_stride, row_stride, column_stride;

  TRANSDUCT_ANYWHERE int64_t row_offset(int64_t b, int64_t row) const {
    return b * batch_stride + row * row_stride;
  }
};

/// How a back end cuts the work. The symbols go in blocks and the cells in groups, so that the
/// tiles' memory grows with neither.
struct JointTiling {
  int32_t block;  // Symbols.
  int32_t tile;   // Cells that go through a product together.
  int32_t group;  // Cells between two updates of the gradients: a multiple of `tile`.
  int32_t workers;
  int64_t library_bytes;  // For cuBLAS.
};

struct JointProblem {
  Problem reduced;
  int32_t hidden, symbols, tokens, blank;
  Operand encoder, predictor, weight, bias;  // Their `data` is set for each run.
  bool has_bias, allow_tf32;
  DType product_dtype;
  Activation activation;
  double negative_slope, tolerance;
  double clamp;              // +inf when off.
  std::uint32_t drop_below;  // An activation whose draw is below this is dropped.
  double keep_scale;
  JointTiling tiling;
  int64_t scratch_size;
  std::uint64_t seal;  // `seal_of` it.

  TRANSDUCT_ANYWHERE bool is_float64() const { return product_dtype == DType::float64; }
  TRANSDUCT_ANYWHERE int32_t rows_per_utterance() const { return reduced.frames * reduced.columns; }

  /// The symbol that has a column of a cell's reduced row to itself, or -1. A label that is blank,
  /// as in the last column of a lattice, has none of its own.
  TRANSDUCT_ANYWHERE int32_t symbol_of(int32_t column, int32_t label) const {
    if (column >= reduced_durations) return tokens + column - reduced_durations;
    if (column == reduced_blank) return blank;
    return column == reduced_label && label != blank ? label : -1;
  }
};

TRANSDUCT_ANYWHERE int64_t padded(int64_t value, int64_t unit) {
  return (value + unit - 1) / unit * unit;
}

/// The size of equal blocks of at most about `most` symbols, as a multiple of `unit`.
inline int32_t even_block(int32_t symbols, int32_t most, int32_t unit) {
  const int32_t blocks = (symbols + most - 1) / most;
  return static_cast<int32_t>(padded((symbols + blocks - 1) / blocks, unit));
}

}  // namespace transduct::detail
