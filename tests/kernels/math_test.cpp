// The vector maths of the baseline build. The contract suite covers the other builds through the
// loss.
#define TRANSDUCT_ISA baseline
#define TRANSDUCT_ISA_baseline

#include <gtest/gtest.h>

#include <cmath>

#include "kernels/cpu/normaliser.hpp"

namespace simd = transduct::detail::cpu::baseline;

TEST(Math, AgreesWithTheStandardLibrary) {
  for (int step = 0; step < 200; ++step) {
    const double x = std::pow(1.1, step - 160);  // From 2e-7 to 41.
    EXPECT_NEAR(simd::exp(simd::splat(-x))[0] / std::exp(-x), 1, 1e-14);
    EXPECT_NEAR(simd::expm1(simd::splat(-x))[0] / std::expm1(-x), 1, 1e-14);
    EXPECT_NEAR(simd::log1p(simd::splat(x))[0] / std::log1p(x), 1, 1e-14);
    const auto single = static_cast<float>(-x);
    EXPECT_NEAR(simd::exp(simd::splat(single))[0] / std::exp(single), 1, 4e-6);
  }
}

TEST(Normaliser, ColumnsWithNoTermsAddNothingEvenToTheLowestFloat) {
  constexpr float lowest = std::numeric_limits<float>::lowest();
  const float row[] = {-INFINITY, -INFINITY, lowest, lowest};
  simd::ColumnsNormaliser<float> none(0, 0, 0, 1), masked(0, 2, 0, 1), two(2, 4, 0, 1);
  const std::int64_t offset = 0;
  const simd::RowList<const float> rows{row, &offset};
  simd::Normalisers<float> sum = none(rows, 1);
  sum.add(masked(rows, 1));
  sum.add(two(rows, 1));
  EXPECT_EQ(sum.largest[0], lowest);
  EXPECT_EQ(1 + sum.rest[0], 2);
}
