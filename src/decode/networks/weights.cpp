#include "decode/networks/weights.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "decode/cpu/kernels.hpp"
#include "kernels/tensor_checks.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::decode {
namespace {

std::string describe_expected(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t extent : shape) {
    text += text.empty() ? "[" : ", ";
    text += extent == any_extent ? "any" : std::to_string(extent);
  }
  return text + "]";
}

Weights copy_tensor(const HostTensor& tensor, const std::string& name,
                    const std::vector<int64_t>& expected) {
  const Operand source = checked_operand(tensor, name, expected);
  std::vector<int64_t> shape = tensor.layout.shape;
  require(std::ranges::count(shape, 0) == 0, name, " is empty: its shape is ", describe(shape));
  const int64_t rows = shape.front();
  shape.insert(shape.begin(), 3 - shape.size(), 1);  // An Operand has three axes.
  constexpr int64_t most_elements = int64_t{1} << 34;
  require(shape[0] * shape[1] <= most_elements / shape[2], name, " has over 2^34 elements");
  const int64_t count = shape[0] * shape[1] * shape[2];
  Weights copy{rows, count / rows, std::vector<float>(count + cpu::row_slack)};
  for (int64_t i = 0; i < shape[0] * shape[1]; ++i) {
    cpu::chosen_decode_kernels().read_row(source, source.row_offset(i / shape[1], i % shape[1]),
                                          shape[2], copy.values.data() + i * shape[2]);
  }
  copy.values.resize(count);
  return copy;
}

}  // namespace

Operand checked_operand(const HostTensor& tensor, const std::string& name,
                        const std::vector<int64_t>& expected) {
  const Layout& layout = tensor.layout;
  const auto fits = [](int64_t have, int64_t want) { return want == any_extent || have == want; };
  if (!std::ranges::equal(layout.shape, expected, fits)) {
    fail(ErrorCode::invalid_argument, name, " has shape ", describe(layout.shape), ", but must be ",
         describe_expected(expected));
  }
  require(!layout.device.is_cuda(), name, " is on a GPU, but the decoder reads host memory");
  check_float(layout, name.c_str());
  for (const int64_t extent : layout.shape) limited(extent, name.c_str(), "entries on one axis");
  std::vector<int64_t> strides = checked_strides(layout, name.c_str());
  const bool empty = std::ranges::count(layout.shape, 0) > 0;
  check_address(tensor.data, name.c_str(), empty, size_of(layout.dtype));
  strides.insert(strides.begin(), 3 - strides.size(), 0);
  return {tensor.data, layout.dtype, strides[0], strides[1], strides[2]};
}

bool all_finite(const float* values, int64_t count) {
  int finite = 1;  // No early exit, so that the loop is vectorised.
  for (int64_t i = 0; i < count; ++i) finite &= static_cast<int>(std::isfinite(values[i]));
  return finite != 0;
}

Weights read_weights(const HostTensor& tensor, const std::string& name,
                     const std::vector<int64_t>& expected) {
  Weights copy = copy_tensor(tensor, name, expected);
  require(all_finite(copy.row(0), copy.rows * copy.columns), name, " holds NaN or infinity");
  return copy;
}

std::vector<float> read_bias(const Affine& layer, const std::string& name, int64_t count) {
  if (!is_present(layer.bias)) return std::vector<float>(count);
  return read_weights(layer.bias, name + "bias", {count}).values;
}

std::vector<float> read_output_bias(const Affine& layer, int64_t count) {
  if (!is_present(layer.bias)) return std::vector<float>(count);
  std::vector<float> bias = copy_tensor(layer.bias, "bias", {count}).values;
  require(std::ranges::all_of(bias, [](float value) { return value < infinity; }),
          "bias holds NaN or infinity");
  return bias;
}

LayerNorm::LayerNorm(const Affine& layer, const std::string& name, int64_t width, double epsilon)
    : epsilon_(epsilon) {
  if (!is_present(layer)) return;
  require(epsilon > 0 && epsilon < infinity, "the epsilon of ", name, " is ", epsilon,
          ", but must be positive");
  gain_ = read_weights(layer.weight, name + ".weight", {width}).values;
  bias_ = read_bias(layer, name + ".", width);
}

void LayerNorm::apply(float* row) const {
  const int64_t width = std::ssize(gain_);
  if (width == 0) return;
  const double mean = std::reduce(row, row + width, 0.0, std::plus<double>()) / double(width);
  const double squares = std::transform_reduce(row, row + width, 0.0, std::plus<>(),
                                               [&](float x) { return (x - mean) * (x - mean); });
  const double scale = 1 / std::sqrt(squares / double(width) + epsilon_);
  for (int64_t i = 0; i < width; ++i) {
    row[i] = static_cast<float>((row[i] - mean) * scale) * gain_[i] + bias_[i];
  }
}

}  // namespace transduct::detail::decode
