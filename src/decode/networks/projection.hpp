// The first and the last layer of the built-in predictors.
#pragma once

#include <algorithm>

#include "decode/networks/linear.hpp"
#include "decode/networks/predictor.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::decode {

/// Returns a copy of an embedding table, with one row for each token. Rows past the last token,
/// which some models have for durations or padding, are ignored.
inline Weights read_embedding(const HostTensor& embedding, const PredictorContext& context) {
  Weights table = read_weights(embedding, "embedding", {any_extent, any_extent});
  require(table.rows >= context.tokens, "embedding has ", table.rows, " rows, but there are ",
          context.tokens, " tokens, the blank included");
  table.rows = context.tokens;
  return table;
}

/// A predictor's last layer, which maps to the joiner's width H. If the model has no such layer,
/// the inputs are copied.
class Projection {
 public:
  Projection(const Affine& layer, int64_t inputs, const PredictorContext& context)
      : hidden_(context.hidden) {
    if (is_present(layer)) {
      linear_.emplace(read_weights(layer.weight, "projection.weight", {hidden_, inputs}),
                      read_bias(layer, "projection.", hidden_), context.weight_dtype);
    }
    require(linear_ || inputs == hidden_, "the predictor's width is ", inputs, " and the joiner's ",
            hidden_, ", so it needs a projection");
  }

  /// `in` is [rows, inputs], and `out` is [rows, H].
  void apply(const float* in, int64_t rows, float* out) const {
    if (!linear_) {
      std::copy_n(in, rows * hidden_, out);
      return;
    }
    // Linear pads each row of its output to `stride()` floats, but `out` has no padding.
    std::vector<float> padded(rows * linear_->stride());
    linear_->apply(in, rows, padded.data());
    for (int64_t i = 0; i < rows; ++i) {
      std::copy_n(&padded[i * linear_->stride()], hidden_, out + i * hidden_);
    }
  }

 private:
  int64_t hidden_;
  std::optional<Linear> linear_;
};

}  // namespace transduct::detail::decode
