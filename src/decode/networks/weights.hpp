// The caller's tensors, checked and copied as floats. Each error names the tensor.
#pragma once

#include <string>

#include "kernels/tensors.hpp"
#include "transduct/decoder.hpp"

namespace transduct::detail::decode {

/// In an expected shape, an axis of any length.
inline constexpr int64_t any_extent = -1;

inline bool is_present(const HostTensor& tensor) {
  return !tensor.layout.shape.empty() || tensor.data != nullptr;
}

inline bool is_present(const Affine& layer) {
  return is_present(layer.weight) || is_present(layer.bias);
}

/// Checks that a tensor holds floats on the host and has the `expected` shape, of one to three
/// axes. Returns its address and strides, and copies nothing.
Operand checked_operand(const HostTensor& tensor, const std::string& name,
                        const std::vector<int64_t>& expected);

/// Whether none of the values is NaN or infinite.
bool all_finite(const float* values, int64_t count);

/// A row-major copy of a tensor, as a matrix. The first axis gives the rows, and the other axes
/// together give the columns.
struct Weights {
  int64_t rows = 0, columns = 0;
  std::vector<float> values{};

  float* row(int64_t i) { return values.data() + i * columns; }
  const float* row(int64_t i) const { return values.data() + i * columns; }
};

/// Copies a tensor. Throws unless it has the `expected` shape, is not empty, and is finite.
Weights read_weights(const HostTensor& tensor, const std::string& name,
                     const std::vector<int64_t>& expected);

/// Copies a layer's bias, or returns zeros if it has none. Throws unless the bias is finite. `name`
/// is a prefix for errors, such as "projection.".
std::vector<float> read_bias(const Affine& layer, const std::string& name, int64_t count);
/// The same for the output layer, whose bias may also hold -inf to rule a token out.
std::vector<float> read_output_bias(const Affine& layer, int64_t count);

/// A layer norm, or the identity if the layer is absent.
class LayerNorm {
 public:
  LayerNorm(const Affine& layer, const std::string& name, int64_t width, double epsilon);
  void apply(float* row) const;

 private:
  std::vector<float> gain_, bias_;
  double epsilon_;
};

}  // namespace transduct::detail::decode
