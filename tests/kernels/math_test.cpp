// The vector maths of the baseline build. The contract suite covers the other builds through the
// loss.
#define TRANSDUCT_ISA baseline
#define TRANSDUCT_ISA_baseline

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "joint/cpu/activation_math.hpp"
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

TEST(Math, KeepsTheLastDigitsOfDoubles) {
  for (int step = 1; step <= 1000; ++step) {
    const double x = step / 1000.0;
    EXPECT_NEAR(simd::exp(simd::splat(-x))[0] / std::exp(-x), 1, 7e-16);
    EXPECT_NEAR(simd::twice_atanh(simd::splat(x / 3))[0] / (2 * std::atanh(x / 3)), 1, 7e-16);
  }
}

TEST(Math, NormalCdfAgreesWithErfcFarIntoItsTail) {
  const auto cdf = [](double x) { return simd::ActivationMath::normal_cdf(simd::splat(x))[0]; };
  for (int step = -3700; step < 900; ++step) {
    const double x = step / 100.0, expected = std::erfc(x / -std::numbers::sqrt2) / 2;
    // Rounding x moves the tail by x^2 times as much.
    EXPECT_NEAR(cdf(x) / expected, 1, 2e-15 + 5e-16 * x * x) << x;
  }
  EXPECT_EQ(cdf(-INFINITY), 0);
  EXPECT_EQ(cdf(INFINITY), 1);
  EXPECT_TRUE(std::isnan(cdf(NAN)));
}

TEST(Normaliser, CountsTiesAndFindsBadLogitsInEveryColumn) {
  const std::int64_t offset = 0;
  for (int symbols = 1; symbols <= 20; ++symbols) {
    simd::ColumnsNormaliser<float> normaliser(0, symbols, 0, 1);
    for (int column = 0; column < symbols; ++column) {
      const auto rest = [&](float others, float own) {
        std::vector<float> row(symbols, others);
        row[column] = own;
        return normaliser({row.data(), &offset}, 1).rest[0];
      };
      EXPECT_EQ(rest(3, 3), symbols - 1);
      EXPECT_EQ(rest(-INFINITY, 3), 0);
      EXPECT_EQ(rest(-INFINITY, -INFINITY), -1);
      EXPECT_NEAR(rest(-30, 0) / std::exp(-30.0), symbols - 1, 1e-4);
      EXPECT_TRUE(std::isnan(rest(3, NAN)) && std::isnan(rest(-INFINITY, NAN)));
      EXPECT_TRUE(std::isnan(rest(3, INFINITY)));
    }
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
