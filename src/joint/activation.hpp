// The joiner's activations and its dropout, on every back end.
//
// `V` is a real or a vector of them. `Math` has its `exp`, for x <= 0, `tanh` and `normal_cdf`.
#pragma once

#include "joint/job.hpp"

namespace transduct::detail {

template <class V>
struct Activated {
  V value, slope;
};

/// NaN stays NaN in the value.
template <class Math, class V, class Real>
TRANSDUCT_ANYWHERE Activated<V> activate(Activation kind, V x, Real negative_slope) {
  const V zero{}, one = zero + 1;
  if (kind == Activation::tanh) {
    const V y = Math::tanh(x);
    return {y, 1 - y * y};
  }
  if (kind == Activation::relu) return {x < 0 ? zero : x, x > 0 ? one : zero};
  if (kind == Activation::leaky_relu) {
    const V slope = x > 0 ? one : zero + negative_slope;
    return {x * slope, slope};
  }
  if (kind == Activation::gelu) {
    const V below = Math::normal_cdf(x);
    constexpr Real inverse_root_two_pi = 0.3989422804014327;
    const V density = Math::exp(x * x * Real(-0.5)) * inverse_root_two_pi;
    return {x * below, below + x * density};
  }
  if (kind == Activation::identity) return {x, one};
  const V odds = Math::exp(x < 0 ? x : -x), greater = 1 / (1 + odds), lesser = odds * greater;
  const V sigmoid = x < 0 ? lesser : greater;
  if (kind == Activation::sigmoid) return {sigmoid, lesser * greater};
  return {x * sigmoid, sigmoid + x * lesser * greater};
}

/// The dropout draws of one cell. They depend on the seed and on (b, t, u, h) alone, so backward
/// finds the same in any order, and every back end the same as the others.
class Draws {
 public:
  Draws() = default;
  TRANSDUCT_ANYWHERE Draws(std::uint64_t seed, JointCell cell)
      : key_(mix(mix(mix(seed) + cell.b) + (static_cast<std::uint64_t>(cell.t) << 32) + cell.u)) {}

  /// The draw for activation `h`, a 32-bit unsigned or a vector of them: MurmurHash3's finaliser.
  template <class Word>
  TRANSDUCT_ANYWHERE Word at(Word h) const {
    Word x = h * 0x9E3779B9U + static_cast<std::uint32_t>(key_);
    x = (x ^ (x >> 16)) * 0x85EBCA6BU;
    x = (x ^ (x >> 13) ^ static_cast<std::uint32_t>(key_ >> 32)) * 0xC2B2AE35U;
    return x ^ (x >> 16);
  }

 private:
  /// A step of SplitMix64.
  TRANSDUCT_ANYWHERE static std::uint64_t mix(std::uint64_t x) {
    x += 0x9E3779B97F4A7C15U;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
    return x ^ (x >> 31);
  }

  std::uint64_t key_ = 0;
};

}  // namespace transduct::detail
