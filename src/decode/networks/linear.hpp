#pragma once

#include <cstdlib>

#include "decode/networks/weights.hpp"

namespace transduct::detail::decode {

/// A linear layer, packed once for products with a few rows. Its outputs are cut into strips (see
/// `ThinProduct`), and the outputs that pad the last strip are always -inf.
class Linear {
 public:
  /// `weight` is [outputs, inputs], and is stored as `dtype`: float32 or bfloat16.
  Linear(const Weights& weight, std::vector<float> bias, DType dtype);
  /// A layer with only the listed outputs of `whole`, in that order. An entry of `no_output` makes
  /// an output that is always -inf.
  Linear(const Linear& whole, std::span<const int64_t> outputs);
  static constexpr int64_t no_output = -1;

  int64_t strips() const { return strips_; }
  /// The floats from one row of outputs to the next.
  int64_t stride() const { return std::ssize(bias_); }

  /// `in` is [rows, inputs] and `out` is [rows, stride]. `maxima` and `sums` are as in
  /// `ThinProduct`. Each thread takes some of the strips for all rows, so each weight is read from
  /// memory once for every 128 rows.
  void apply(const float* in, int64_t rows, float* out, float* maxima = nullptr,
             float* sums = nullptr) const;

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  /// Makes room for weights of zero, and fills the bias up to whole strips with -inf.
  void allocate(int64_t outputs);
  /// Where an output's first weight is in `packed_`. Its others follow, a strip's width apart.
  int64_t start_of(int64_t output) const;

  int64_t inputs_, strips_ = 0;
  bool is_bfloat16_;
  std::vector<float> bias_;
  std::unique_ptr<void, Free> packed_;
};

}  // namespace transduct::detail::decode
