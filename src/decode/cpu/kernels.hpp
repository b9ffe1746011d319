// The decoder's vector kernels. Each treats a row in the same way whatever rows come with it, which
// is why results do not depend on the batch.
#pragma once

#include "kernels/cpu/dispatch.hpp"
#include "kernels/tensors.hpp"
#include "transduct/joint.hpp"

namespace transduct::detail::cpu {

/// The floats in the widest vector. `read_row` may write this many past a row's end.
inline constexpr int64_t row_slack = 16;

/// out = in . weights + bias, for few rows. The outputs are cut into *strips* of `strip_width`,
/// which is what the kernel keeps in registers, and the weights are packed as
/// [strips][depth][strip_width].
struct ThinProduct {
  const void* weights;
  bool is_bfloat16;
  const float* bias;  // [strips * strip_width]
  int64_t strips, depth;
  const float* in;  // [rows, depth]
  int64_t rows;
  float* out;  // [rows, strips * strip_width]
  // Both are null, or [rows, strips]. They receive the greatest output of each strip and the
  // strip's sum of exp(output - greatest), from which the joiner gets its softmax and its best
  // labels.
  float* maxima;
  float* sums;
};

struct DecodeKernels {
  int64_t strip_width;
  /// Computes strips [first, end) for all rows.
  void (*multiply)(const ThinProduct& product, int64_t first, int64_t end);
  /// Converts `count` elements to floats.
  void (*read_row)(const Operand& source, int64_t offset, int64_t count, float* row);
  /// The log of the sum of exp(output), from one row of a product's `maxima` and `sums`.
  double (*log_total)(const float* maxima, const float* sums, int64_t strips);
  /// out = activation(a + b)
  void (*activate_sum)(Activation kind, float negative_slope, const float* a, const float* b,
                       int64_t count, float* out);
  /// The two halves of an LSTM layer's step, between which the cell may be normalised. `gates` has
  /// 4 `units` entries, before their activations, in the order input, forget, update, output.
  void (*lstm_cell)(const float* gates, const float* old_cell, int64_t units, float* cell);
  void (*lstm_output)(const float* gates, const float* cell, int64_t units, float* output);
};

TRANSDUCT_DECLARE_BUILDS(const DecodeKernels& decode_kernels())

inline const DecodeKernels& chosen_decode_kernels() {
  return TRANSDUCT_CHOSEN_BUILD(decode_kernels);
}

}  // namespace transduct::detail::cpu
