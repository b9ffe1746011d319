#include "contract/joiner.hpp"

#include <cmath>
#include <cstdlib>
#include <numbers>

#include "contract/family.hpp"
#include "joint/activation.hpp"

using namespace transduct;
using std::int64_t;

// The suite's shapes are too small for a shortlist to save time on the CPU. The CPU must take one
// all the same, to test the method and to be compared with CUDA, which does not weigh its cost.
[[maybe_unused]] static const int any_size = setenv("TRANSDUCT_SHORTLIST_ANY_SIZE", "1", 1);

namespace {

double activation_of(const JointOptions& options, double x) {
  switch (options.activation) {
    case Activation::tanh:
      return std::tanh(x);
    case Activation::relu:
      return x < 0 ? 0 : x;
    case Activation::leaky_relu:
      return x < 0 ? x * options.negative_slope : x;
    case Activation::gelu:
      return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
    case Activation::silu:
      return x / (1 + std::exp(-x));
    case Activation::sigmoid:
      return 1 / (1 + std::exp(-x));
    default:
      return x;
  }
}

/// From the left at a kink, as PyTorch takes it.
double slope_of(const JointOptions& options, double x) {
  const auto f = [&](double step) { return activation_of(options, x + step); };
  const bool has_kink =
      options.activation == Activation::relu || options.activation == Activation::leaky_relu;
  if (has_kink) return x > 0 ? 1 : -activation_of(options, -1);
  return (8 * (f(1e-3) - f(-1e-3)) - (f(2e-3) - f(-2e-3))) / 12e-3;
}

std::vector<double> values_of(Tensor& tensor) {
  int64_t count = 1;
  for (const int64_t extent : tensor.layout.shape) count *= extent;
  std::vector<double> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = tensor.get(i);
  return values;
}

}  // namespace

Joiner::Joiner(std::mt19937& random, const Batch& batch, int hidden, std::array<DType, 4> dtypes)
    : integers(batch), options{batch.options}, hidden_(hidden) {
  const auto& shape = integers.logits.layout.shape;
  const std::vector<int64_t> shapes[] = {
      {shape[0], shape[1], hidden}, {shape[0], shape[2], hidden}, {shape[3], hidden}, {shape[3]}};
  std::normal_distribution<double> normal;
  for (int k = 0; k < 4; ++k) {
    Tensor& input = inputs.emplace_back(dtypes[k], shapes[k], batch.order, NAN);
    gradients.emplace_back(dtypes[k], shapes[k], Order::row_major, 7);
    const auto count = static_cast<int64_t>(values_of(input).size());
    for (int64_t i = 0; i < count; ++i) {
      if (k < 2) {
        const Sample& sample = batch.samples[i / hidden / shapes[k][1]];
        const auto rows = k == 0 ? sample.frames : static_cast<int64_t>(sample.labels.size()) + 1;
        if (i / hidden % shapes[k][1] >= rows) continue;
      }
      input.set(i, normal(random) * (k == 2 ? 2 / std::sqrt(hidden) : 0.7));
    }
  }
}

void Joiner::train() {
  options.activation = Activation::leaky_relu;
  options.negative_slope = 0.9;
  const Batch& batch = integers.batch;
  Tensor &encoded = inputs[0], &weight = inputs[2];
  const int64_t frames = encoded.layout.shape[1];
  const auto favour = [&](int64_t frame, int64_t symbol) {
    for (int64_t h = 0; h < hidden_; ++h) {
      const int64_t i = frame * hidden_ + h;
      encoded.set(i, encoded.get(i) + 4 * weight.get(symbol * hidden_ + h));
    }
  };
  for (int64_t b = 0; b < std::ssize(batch.samples); ++b) {
    const Sample& sample = batch.samples[b];
    for (int t = 0; t < sample.frames; ++t) favour(b * frames + t, batch.blank);
    for (int64_t u = 0; u < std::ssize(sample.labels) && sample.frames > 0; ++u) {
      favour(b * frames + u * sample.frames / std::ssize(sample.labels), sample.labels[u]);
    }
  }
}

JointPlan Joiner::plan() const {
  const RnntLayouts given = integers.layouts();
  return {{inputs[0].layout, inputs[1].layout, inputs[2].layout,
           has_bias ? std::optional(inputs[3].layout) : std::nullopt, given.targets,
           given.logit_lengths, given.target_lengths, given.windows},
          integers.batch.blank,
          options};
}

JointBuffers Joiner::buffers() {
  workspace.resize(plan().workspace_size(), std::byte{0xFF});
  scratch.assign(plan().scratch_size(), std::byte{0xFF});
  return {inputs[0].data(),
          inputs[1].data(),
          inputs[2].data(),
          has_bias ? inputs[3].data() : nullptr,
          integers.targets.data(),
          integers.logit_lengths.data(),
          integers.target_lengths.data(),
          integers.batch.windowed ? integers.windows.data() : nullptr,
          integers.loss.data(),
          gradients[0].data(),
          gradients[1].data(),
          gradients[2].data(),
          has_bias ? gradients[3].data() : nullptr,
          integers.upstream.data(),
          seed,
          nullptr,
          workspace.data(),
          workspace.size(),
          scratch.data(),
          scratch.size()};
}

testing::AssertionResult Joiner::matches_reference(double error) {
  const Batch& batch = integers.batch;
  const int64_t symbols = batch.symbols, hidden = hidden_;
  std::vector<double> x[4], wanted[4];
  for (int k = 0; k < 4; ++k) wanted[k].resize((x[k] = values_of(inputs[k])).size());
  for (int b = 0; b < static_cast<int>(batch.samples.size()); ++b) {
    Sample sample = batch.samples[b];
    const int width = static_cast<int>(sample.labels.size()) + 1;
    // Calls `visit(cell, its place in each input, the activation, its slope)` for each h.
    const auto for_activations = [&](const auto& visit) {
      for (int cell = 0; cell < sample.frames * width; ++cell) {
        const detail::Draws draws(seed, {b, cell / width, cell % width});
        for (int64_t h = 0; h < hidden; ++h) {
          const int64_t e = (b * inputs[0].layout.shape[1] + cell / width) * hidden + h;
          const int64_t p = (b * inputs[1].layout.shape[1] + cell % width) * hidden + h;
          const bool kept = draws.at(static_cast<std::uint32_t>(h)) >= options.dropout * 0x1p32;
          const double factor = kept ? 1 / (1 - options.dropout) : 0, sum = x[0][e] + x[1][p];
          visit(cell * symbols, h, e, p, activation_of(options, sum) * factor,
                slope_of(options, sum) * factor);
        }
      }
    };
    for (std::size_t i = 0; i < sample.logits.size(); ++i)
      sample.logits[i] = has_bias ? x[3][i % symbols] : 0;
    for_activations([&](int64_t row, int64_t h, int64_t, int64_t, double value, double) {
      for (int64_t v = 0; v < symbols; ++v) sample.logits[row + v] += value * x[2][v * hidden + h];
    });
    const Expected expected = Family(sample, batch.symbols, batch.blank, batch.options).expected();
    const double cost = integers.loss.get(b), scale = integers.upstream.get(b);
    if (cost != expected.cost &&
        !(std::abs(cost - expected.cost) <= error * std::max(std::abs(cost), 1.0))) {
      return testing::AssertionFailure()
             << "sample " << b << " costs " << cost << ", not " << expected.cost;
    }
    for_activations([&](int64_t row, int64_t h, int64_t e, int64_t p, double value, double slope) {
      for (int64_t v = 0; v < symbols; ++v) {
        const double g = expected.gradient[row + v] * scale;
        wanted[0][e] += g * x[2][v * hidden + h] * slope;
        wanted[1][p] += g * x[2][v * hidden + h] * slope;
        wanted[2][v * hidden + h] += g * value;
        wanted[3][v] += h == 0 ? g : 0;
      }
    });
  }
  for (int k = 0; k < (has_bias ? 4 : 3); ++k) {
    const auto got = values_of(gradients[k]);
    double off = 0, norm = 0;
    for (std::size_t i = 0; i < got.size(); ++i) {
      off += (got[i] - wanted[k][i]) * (got[i] - wanted[k][i]);
      norm += wanted[k][i] * wanted[k][i];
    }
    const DType dtype = gradients[k].layout.dtype;
    const double allowed = error + (dtype == DType::bfloat16  ? 4e-3
                                    : dtype == DType::float16 ? 5e-4
                                    : dtype == DType::float32 ? 1e-7
                                                              : 0);
    if (!(off <= allowed * allowed * norm)) {
      return testing::AssertionFailure()
             << "gradient " << k << " is off by " << std::sqrt(off / norm);
    }
  }
  return testing::AssertionSuccess();
}
