// What `activate` needs on the CPU, besides exp.
#pragma once

#include "joint/activation.hpp"
#include "kernels/cpu/math.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

struct ActivationMath : Math {
  /// With m = expm1(-2 |x|), tanh |x| = m / (-2 - m). The sign bit is taken off and put back.
  template <class V>
  TRANSDUCT_INLINE static V tanh(V x) {
    using Bits = decltype(x < x);
    const Bits sign = reinterpret<Bits>(x) & reinterpret<Bits>(-V{});
    const V less_one = expm1(reinterpret<V>(reinterpret<Bits>(x) ^ sign) * -2);
    return reinterpret<V>(reinterpret<Bits>(less_one / (-2 - less_one)) ^ sign);
  }

  /// The tail is exp(-x^2 / 2) times a minimax polynomial in 1 / (1 + 0.28 |x|), good to 2e-7.
  TRANSDUCT_INLINE static Floats normal_cdf(Floats x) {
    const Floats t = 1 / (1 + 0.28F * (x < 0 ? -x : x));
    Floats p = t * 0.0309927542F - 0.175464348F;
    for (const float term :
         {0.314015392F, -0.16012748F, 0.188798659F, 0.0742956929F, 0.11606648F, 0.111422776F}) {
      p = p * t + term;
    }
    const Floats tail = p * t * exp(x * x * -0.5F);
    return x < 0 ? tail : 1 - tail;
  }

  /// The same form, with an interpolant at Chebyshev's nodes that is good to 1e-15.
  TRANSDUCT_INLINE static Doubles normal_cdf(Doubles x) {
    static constexpr std::array terms{
        0.15383860995001258,     0.13307650057801135,     0.09906112319399478,
        0.06270663133425991,     0.03300407323410223,     0.013823727741280873,
        0.0041590133594833194,   0.0005986753540318707,   -0.00015957387478938276,
        -0.00010897981415466318, -1.1875173560424339e-05, 9.952577736059616e-06,
        3.3363388893381767e-06,  -7.962549846283206e-07,  -5.540529789371985e-07,
        6.752637591289214e-08,   8.686248600209437e-08,   -8.770472158384658e-09,
        -1.3308014802505023e-08, 2.1247874879865943e-09,  1.5147404913905206e-09,
        -4.412372171591377e-10};
    const Doubles t = 5 / (5 + (x < 0 ? -x : x));
    const Doubles tail = polynomial(terms, 2 * t - 1) * t * exp(x * x * -0.5);
    return x < 0 ? tail : 1 - tail;
  }
};

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
