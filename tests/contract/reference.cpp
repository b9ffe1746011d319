#include "contract/reference.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

using transduct::DType;

namespace {

constexpr double inf = std::numeric_limits<double>::infinity();

std::vector<double> log_softmax(std::vector<double> logits, int symbols) {
  for (auto row = logits.begin(); row != logits.end(); row += symbols) {
    const auto best = std::max_element(row, row + symbols);
    const double largest = *best;
    if (largest == -inf) continue;
    double rest = 0;
    for (auto x = row; x != row + symbols; ++x) rest += x == best ? 0 : std::exp(*x - largest);
    const double log_sum = std::log1p(rest);
    for (auto x = row; x != row + symbols; ++x) *x = *x - largest - log_sum;
  }
  return logits;
}

int mantissa_bits(DType dtype) { return dtype == DType::float16 ? 10 : 7; }

std::uint16_t encode(double value, int mantissa) {
  const int bias = (1 << (14 - mantissa)) - 1, infinite = (2 * bias + 1) << mantissa;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return 0x7FFF;
  if (std::isinf(value)) return sign | infinite;
  const int exponent = value == 0 ? 1 - bias : std::max(std::ilogb(value), 1 - bias);
  const auto steps = std::lrint(std::ldexp(std::abs(value), mantissa - exponent));
  return sign | std::min<long>(((exponent + bias - 1) << mantissa) + steps, infinite);
}

double decode(std::uint16_t bits, int mantissa) {
  const int bias = (1 << (14 - mantissa)) - 1, field = (bits & 0x7FFF) >> mantissa;
  const int fraction = bits & ((1 << mantissa) - 1);
  double size =
      std::ldexp(fraction + (field ? 1 << mantissa : 0), std::max(field, 1) - bias - mantissa);
  if (field == 2 * bias + 1) size = fraction ? std::nan("") : inf;
  return bits & 0x8000 ? -size : size;
}

template <class T>
void put(std::byte* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

template <class T>
T get(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

}  // namespace

double log_add(double a, double b) {
  if (a < b) std::swap(a, b);
  return b == -inf ? a : a + std::log1p(std::exp(b - a));
}

Expected reference(const Sample& sample, int symbols, int blank,
                   const transduct::RnntOptions& options) {
  const int frames = sample.frames, width = static_cast<int>(sample.labels.size()) + 1;
  Expected result{options.zero_infinity ? 0 : inf, std::vector<double>(sample.logits.size())};
  if (frames == 0) return width == 1 ? Expected{} : result;
  if (std::any_of(sample.logits.begin(), sample.logits.end(),
                  [](double x) { return !(x < inf); })) {
    return {std::nan(""), std::vector(sample.logits.size(), std::nan(""))};
  }
  const auto scores =
      options.fused_log_softmax ? log_softmax(sample.logits, symbols) : sample.logits;
  const auto row = [&](int t, int u) { return static_cast<std::size_t>(t * width + u) * symbols; };
  const auto stay = [&](int t, int u) { return scores[row(t, u) + blank]; };
  const auto emit = [&](int t, int u) {
    return u + 1 < width ? scores[row(t, u) + sample.labels[u]] : -inf;
  };
  std::vector alpha(frames + 1, std::vector(width + 1, -inf));
  auto beta = alpha;
  alpha[0][0] = beta[frames][width - 1] = 0;
  for (int t = 0; t < frames; ++t) {
    for (int u = 0; u < width; ++u) {
      alpha[t + 1][u] = alpha[t][u] + stay(t, u);
      alpha[t][u + 1] = log_add(alpha[t][u + 1], alpha[t][u] + emit(t, u));
    }
  }
  for (int t = frames - 1; t >= 0; --t) {
    for (int u = width - 1; u >= 0; --u) {
      beta[t][u] = log_add(stay(t, u) + beta[t + 1][u], emit(t, u) + beta[t][u + 1]);
    }
  }
  if (beta[0][0] == -inf) return result;

  result.cost = -beta[0][0];
  for (int t = 0; t < frames; ++t) {
    for (int u = 0; u < width; ++u) {
      const double stayed = std::exp(alpha[t][u] + stay(t, u) + beta[t + 1][u] + result.cost);
      const double emitted = std::exp(alpha[t][u] + emit(t, u) + beta[t][u + 1] + result.cost);
      double* gradient = &result.gradient[row(t, u)];
      for (int v = 0; v < symbols && options.fused_log_softmax; ++v) {
        gradient[v] = (stayed + emitted) * std::exp(scores[row(t, u) + v]);
      }
      gradient[blank] -= stayed;
      if (u + 1 < width) gradient[sample.labels[u]] -= emitted;
    }
  }
  if (options.clamp > 0) {
    for (double& x : result.gradient) x = std::clamp(x, -options.clamp, options.clamp);
  }
  return result;
}

double cost_of_all_paths(const Sample& sample, int symbols, int blank) {
  const int labels = static_cast<int>(sample.labels.size()), steps = sample.frames + labels;
  const auto scores = log_softmax(sample.logits, symbols);
  double total = 0;
  // Bit i of a path is set if step i emits a label. The last step is a blank.
  for (unsigned path = 0; path < 1U << (steps - 1); ++path) {
    if (std::popcount(path) != labels) continue;
    double score = 0;
    for (int step = 0, u = 0; step < steps; ++step) {
      const int cell = (step - u) * (labels + 1) + u;
      score += scores[cell * symbols + (path >> step & 1U ? sample.labels[u++] : blank)];
    }
    total += std::exp(score);
  }
  return -std::log(total);
}

double cost_of_equal_logits(int frames, int labels, int symbols) {
  const double log_paths =
      std::lgamma(frames + labels) - std::lgamma(labels + 1) - std::lgamma(frames);
  return (frames + labels) * std::log(symbols) - log_paths;
}

void write_element(DType dtype, std::byte* address, double value) {
  if (dtype == DType::float64) return put(address, value);
  if (dtype == DType::float32) return put(address, static_cast<float>(value));
  if (dtype == DType::int64) return put(address, static_cast<std::int64_t>(value));
  if (dtype == DType::int32) return put(address, static_cast<std::int32_t>(value));
  put(address, encode(value, mantissa_bits(dtype)));
}

double read_element(DType dtype, const std::byte* address) {
  if (dtype == DType::float64) return get<double>(address);
  if (dtype == DType::float32) return get<float>(address);
  return decode(get<std::uint16_t>(address), mantissa_bits(dtype));
}

double rounded(DType dtype, double value) {
  std::byte bytes[8];
  write_element(dtype, bytes, value);
  return read_element(dtype, bytes);
}
