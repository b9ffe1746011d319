// exp, expm1 and log1p on vectors.
#pragma once

#include <array>
#include <numbers>

#include "kernels/cpu/vector.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// To the nearest integer, for values of less than 2^22.
template <class V>
TRANSDUCT_INLINE V round_small(V x) {
  constexpr LaneOf<V> shift = std::is_same_v<V, Floats> ? 0x1.8p23 : 0x1.8p52;
  return (x + shift) - shift;
}

/// terms[0] + terms[1] x + ..., as two interleaved chains to halve the latency.
template <std::size_t count>
TRANSDUCT_INLINE Doubles polynomial(const std::array<double, count>& terms, Doubles x) {
  static_assert(count % 2 == 0);
  const Doubles square = x * x;
  Doubles even = splat(terms[count - 2]), odd = splat(terms[count - 1]);
  TRANSDUCT_UNROLL for (std::size_t k = count - 2; k > 0; k -= 2) {
    even = even * square + terms[k - 2];
    odd = odd * square + terms[k - 1];
  }
  return odd * x + even;
}

/// (2^f - 1) / f for |f| <= 1/2. With it 2^f is a minimax polynomial, good to 1e-7.
TRANSDUCT_INLINE Floats growth(Floats f) {
  Floats p = f * 0.00132647273F + 0.00967151299F;
  p = p * f + 0.0555073358F;
  p = p * f + 0.240222424F;
  return p * f + 0.693147004F;
}

/// The same in doubles: an interpolant at Chebyshev's nodes, good to the last digit.
TRANSDUCT_INLINE Doubles growth(Doubles f) {
  static constexpr std::array terms{
      0.6931471805599453,     0.24022650695910072,    0.055504108664821625,
      0.00961812910762848,    0.001333355814640647,   0.00015403530393370734,
      1.5252733841556773e-05, 1.3215486808705563e-06, 1.0178057087733941e-07,
      7.0548973041554995e-09, 4.4558179083360645e-10, 2.5729324177362305e-11};
  return polynomial(terms, f);
}

/// e^x = whole * 2^fraction, for x <= 0, where `whole` is a power of two or, if subnormal, 0.
template <class V>
struct PowerOfTwo {
  V whole, fraction;

  TRANSDUCT_INLINE explicit PowerOfTwo(V x) {
    using Real = LaneOf<V>;
    constexpr bool single = std::is_same_v<Real, float>;
    using Bits = Vector<std::conditional_t<single, std::uint32_t, std::uint64_t>>;
    // Adding `shift` rounds to an integer, and leaves that power's exponent field in the low bits.
    constexpr Real bias = single ? 127 : 1023, shift = (single ? 0x1p23 : 0x1p52) + bias;
    const V power = max(splat(-bias), x * std::numbers::log2e_v<Real>);
    const V shifted = power + shift;
    fraction = power - (shifted - shift);
    whole = reinterpret<V>(reinterpret<Bits>(shifted) << (single ? 23 : 52));
  }
};

/// e^x for x <= 0: exactly 1 at 0, 0 where it would be subnormal and at -inf, NaN for NaN.
template <class V>
TRANSDUCT_INLINE V exp(V x) {
#if defined(TRANSDUCT_ISA_avx512)
  if constexpr (std::is_same_v<V, Floats>) {
    const Floats power = x * std::numbers::log2e_v<float>;
    const Floats fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(growth(fraction) * fraction + 1, power - fraction);
  }
#endif
  const PowerOfTwo power(x);
  return (growth(power.fraction) * power.fraction + 1) * power.whole;
}

/// e^x - 1 for x <= 0, with all its digits near 0.
template <class V>
TRANSDUCT_INLINE V expm1(V x) {
  const PowerOfTwo power(x);
  return growth(power.fraction) * (power.fraction * power.whole) + (power.whole - 1);
}

/// log((1 + s) / (1 - s)) for |s| <= 1/3, which is log1p(y) for s = y / (2 + y). The polynomial is
/// an interpolant at Chebyshev's nodes, good to 5e-17.
TRANSDUCT_INLINE Doubles twice_atanh(Doubles s) {
  static constexpr std::array terms{2.0,
                                    0.6666666666668257,
                                    0.399999999952876,
                                    0.2857142911165716,
                                    0.22222190861346283,
                                    0.1818285980047391,
                                    0.15363676248891633,
                                    0.13591305485579894,
                                    0.09880789048764786,
                                    0.17780763826113302};
  return s * polynomial(terms, s * s);
}

/// log(1 + x) for finite x >= 0.
TRANSDUCT_INLINE Doubles log1p(Doubles x) {
  using Bits = Vector<std::uint64_t>;
  // 1 + x = 2^exponent * mantissa, with the mantissa within a factor of sqrt(2) of 1.
  const Bits least = reinterpret<Bits>(splat(std::numbers::sqrt2 / 2)),
             bits = reinterpret<Bits>(x + 1);
  const Bits power = (bits - least) >> 52;
  const Doubles exponent = reinterpret<Doubles>(power | reinterpret<Bits>(splat(0x1p52))) - 0x1p52;
  const Doubles y = exponent == 0 ? x : reinterpret<Doubles>(bits - (power << 52)) - 1;
  return exponent * std::numbers::ln2 + twice_atanh(y / (2 + y));
}

/// For the formulas that the back ends share.
struct Math {
  template <class V>
  TRANSDUCT_INLINE static V exp(V x) {
    return TRANSDUCT_ISA::exp(x);
  }
  TRANSDUCT_INLINE static Doubles log1p(Doubles x) { return TRANSDUCT_ISA::log1p(x); }
};

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
