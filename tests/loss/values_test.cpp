// The contract's numbers.
#include <algorithm>
#include <cmath>
#include <limits>

#include "contract/batch.hpp"

using namespace transduct;

namespace {

constexpr double inf = std::numeric_limits<double>::infinity();
constexpr DType dtypes[] = {DType::float32, DType::float16, DType::bfloat16, DType::float64};

class Values : public testing::Test {
 protected:
  int below(int bound) { return static_cast<int>(random() % bound); }
  bool one_in(int count) { return below(count) == 0; }

  Batch random_batch() {
    Batch batch;
    batch.symbols = 2 + below(one_in(4) ? 300 : 40);
    batch.blank = below(2 * batch.symbols) - batch.symbols;
    batch.options = {one_in(4) ? 0.05 : -1, !one_in(5), one_in(4), one_in(2), !one_in(4)};
    batch.dtype = dtypes[below(4)];
    batch.packed = one_in(2);
    batch.in_place = one_in(3);
    batch.float32_gradient = one_in(3);
    batch.padding = below(3);
    batch.order = one_in(2) ? Order::row_major : static_cast<Order>(below(4));
    batch.gradient_order = one_in(2) ? batch.order : static_cast<Order>(below(4));
    batch.integer_dtype = one_in(2) ? DType::int32 : DType::int64;
    batch.host_integers = one_in(3);
    const bool scaled = one_in(2);
    for (int b = below(4); b > 0; --b) {
      Sample& sample = batch.add(random, below(7), below(one_in(4) ? 37 : 5), one_in(3) ? 12 : 1);
      if (one_in(4)) {
        for (double& x : sample.logits) x = one_in(8) ? -inf : x;
      }
      if (scaled) batch.upstream.push_back((below(9) - 3) * 0.375);
    }
    return batch;
  }

  /// A sample whose one likely path wins each step by `margin`.
  Sample& add_confident(Batch& batch, int frames, int labels, double margin) {
    Sample& sample = batch.add(random, frames, labels, 0.5);
    for (int t = 0; t < frames; ++t) {
      for (int u = 0; u <= labels; ++u) {
        const int symbol = u < labels && u * frames <= t * labels ? sample.labels[u] : batch.blank;
        sample.logits[(t * (labels + 1) + u) * batch.symbols + symbol] += margin;
      }
    }
    return sample;
  }

  std::mt19937 random{20261225};
};

}  // namespace

TEST_F(Values, EqualTheSumOverAllPaths) {
  Batch batch{.dtype = DType::float64};
  for (int frames = 1; frames <= 5; ++frames) {
    for (int labels = 0; labels <= 5; ++labels) batch.add(random, frames, labels);
  }
  Tensors tensors(batch);
  tensors.run();
  for (int b = 0; b < 30; ++b) {
    EXPECT_NEAR(tensors.loss.get(b), cost_of_all_paths(batch.samples[b], 5, 0), 1e-12);
  }
  EXPECT_TRUE(tensors.matches_reference());
}

TEST_F(Values, ReferenceGradientIsTheSlopeOfThePathSum) {
  Batch batch;
  Sample sample = batch.add(random, 3, 2);
  const Expected expected = reference(sample, 5, 0, {});
  for (std::size_t i = 0; i < sample.logits.size(); ++i) {
    sample.logits[i] += 1e-6;
    EXPECT_NEAR((cost_of_all_paths(sample, 5, 0) - expected.cost) / 1e-6, expected.gradient[i],
                1e-6);
    sample.logits[i] -= 1e-6;
  }
}

TEST_F(Values, EqualTheClosedForm) {
  const struct {
    int frames, labels, symbols;
    double cost;
  } cases[] = {{1, 2, 5, 4.828314},
               {3, 0, 5, 4.828314},
               {2, 10, 5, 16.915360},
               {3, 2, 5, 6.255430},
               {4, 1100, 3, 1193.645081}};
  for (const auto& [frames, labels, symbols, cost] : cases) {
    Batch batch{.symbols = symbols, .padding = 1};
    batch.add(random, frames, labels, 0);
    Tensors tensors(batch);
    tensors.run();
    EXPECT_NEAR(cost_of_equal_logits(frames, labels, symbols), cost, 1e-6);
    EXPECT_NEAR(tensors.loss.get(0), cost, 1e-6 * cost);
    EXPECT_TRUE(tensors.matches_reference());
  }
}

TEST_F(Values, RandomBatchesMatchTheReference) {
  for (int trial = 0; trial < 150; ++trial) ASSERT_TRUE(is_right(random_batch())) << trial;
}

TEST_F(Values, EveryRowLengthAndAlignment) {
  for (const DType dtype : dtypes) {
    for (int symbols = 1; symbols < 5000; symbols += symbols < 36 ? 1 : symbols / 2) {
      Batch batch{.symbols = symbols, .dtype = dtype, .in_place = one_in(2), .order = Order::gaps};
      batch.float32_gradient = one_in(2);
      batch.add(random, 1, symbols == 1 ? 0 : 8);
      ASSERT_TRUE(is_right(batch)) << name_of(dtype) << " " << symbols;
    }
  }
}

TEST_F(Values, VeryLongRows) {
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    Batch batch{.symbols = 32003, .dtype = dtype};
    batch.add(random, 2, 1);
    batch.add(random, 1, 1, 0).logits[5] = 0.7;  // Equal terms, whose rounding errors add up.
    EXPECT_TRUE(is_right(batch));
  }
}

TEST_F(Values, PrecisionHoldsOnLongUtterances) {
  const int frames = is_slow_device() ? 150 : 433, labels = is_slow_device() ? 40 : 101;
  Batch batch{.symbols = 17, .packed = true};
  batch.add(random, frames, labels);
  batch.add(random, frames, labels, 25);  // Thousands of nats.
  Sample& mistaken = add_confident(batch, frames, labels, 9);
  std::shuffle(mistaken.labels.begin(), mistaken.labels.end(), random);
  EXPECT_TRUE(is_right(batch));
}

TEST_F(Values, CostsNearZeroKeepFourDigits) {
  for (const double margin : {10, 20, 45}) {
    Batch batch{.symbols = 37};
    add_confident(batch, 20, 6, margin);
    Tensors tensors(batch);
    tensors.run();
    const Expected expected = reference(tensors.batch.samples[0], 37, 0, {});
    EXPECT_LT(expected.cost, 0.1);
    EXPECT_NEAR(tensors.loss.get(0) / expected.cost, 1, 1e-4) << margin;
    EXPECT_NEAR(tensors.gradient_of(0).back() / expected.gradient.back(), 1, 1e-4);
  }
}

TEST_F(Values, CostsNearZeroKeepFourDigitsWhenLabelsMayComeAtSeveralFrames) {
  for (const double margin : {15, 20, 25}) {
    Batch batch{.symbols = 30};
    Sample& sample = add_confident(batch, 40, 10, margin);
    for (int u = 1; u < 10; ++u) {  // Label u is due at frame 4u; it may also come two earlier.
      for (const int t : {4 * u - 2, 4 * u - 1}) {
        sample.logits[(t * 11 + u) * 30 + sample.labels[u]] += margin;
      }
    }
    Tensors tensors(batch);
    tensors.run();
    const double cost = reference(tensors.batch.samples[0], 30, 0, {}).cost;
    EXPECT_LT(cost, 1e-3);
    EXPECT_NEAR(tensors.loss.get(0) / cost, 1, 1e-4) << margin;
  }
}

TEST_F(Values, CostThatOverflowsCountsAsNoPath) {
  Batch batch{.options = {.zero_infinity = true}};
  auto& logits = batch.add(random, 2, 0).logits;
  logits[0] = logits[5] = std::numeric_limits<float>::lowest();
  Tensors tensors(batch);
  tensors.run();
  EXPECT_EQ(tensors.loss.get(0), 0);
  for (const double x : tensors.gradient_of(0)) EXPECT_EQ(x, 0);
}

TEST_F(Values, HugeLogitsAndFiniteMasks) {
  Batch batch{.symbols = 20};
  for (double& x : batch.add(random, 4, 3).logits) x += 1e6;
  for (double& x : batch.add(random, 4, 3, 0).logits) x = -3e38;
  batch.add(random, 4, 3).logits[20] = std::numeric_limits<float>::lowest();
  EXPECT_TRUE(is_right(batch));
}

TEST_F(Values, NoPathCostsInfinityWithZeroGradient) {
  for (const bool zero_infinity : {false, true}) {
    Batch batch{.options = {.zero_infinity = zero_infinity}};
    std::fill_n(batch.add(random, 3, 2).logits.begin(), 5, -inf);       // The first row.
    std::fill_n(batch.add(random, 3, 2).logits.begin() + 20, 5, -inf);  // A row with a way round.
    batch.add(random, 0, 2);
    batch.add(random, 0, 0);
    Tensors tensors(batch);
    tensors.run();
    EXPECT_EQ(tensors.loss.get(0), zero_infinity ? 0 : inf);
    EXPECT_TRUE(std::isfinite(tensors.loss.get(1)));
    EXPECT_TRUE(tensors.matches_reference());
  }
}

TEST_F(Values, NanOrInfinityAnywhereSpoilsOnlyItsUtterance) {
  for (int trial = 0; trial < 60; ++trial) {
    Batch batch = random_batch();
    batch.upstream.clear();
    auto& logits = batch.add(random, 4, 5, 30).logits;
    if (one_in(3)) std::fill(logits.begin(), logits.end(), -inf);
    logits[random() % logits.size()] = one_in(2) ? inf : std::nan("");
    batch.add(random, 2, 1);
    ASSERT_TRUE(is_right(batch)) << trial;
  }
}

TEST_F(Values, SixteenBitGradientsAreRoundedOnce) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    Batch batch{.symbols = 41, .upstream = {1e-3, 1, 3e5}, .dtype = dtype};
    for (int b = 0; b < 3; ++b) batch.add(random, 5, 3, 3);
    Tensors narrow(batch);
    batch.float32_gradient = true;
    Tensors wide(batch);
    narrow.run();
    wide.run();
    int subnormal = 0, infinite = 0;
    for (int i = 0; i < 3 * 5 * 4 * 41; ++i) {
      const double value = narrow.gradient.get(i);
      ASSERT_EQ(value, rounded(dtype, wide.gradient.get(i)));
      subnormal += value != 0 && std::abs(value) < 0x1p-14;
      infinite += std::isinf(value);
    }
    EXPECT_GT(subnormal, 0);
    EXPECT_EQ(infinite > 0, dtype == DType::float16);
  }
}

TEST_F(Values, SubnormalGradientsAreFlushed) {
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    Batch batch{.symbols = 200, .upstream = {0.01}, .dtype = dtype};
    double logit = 0;
    for (double& x : batch.add(random, 1, 0).logits) x = logit -= 0.5;
    Tensors tensors(batch);
    tensors.run();
    for (const double x : tensors.gradient_of(0)) EXPECT_TRUE(x == 0 || std::abs(x) >= 0x1p-126);
  }
}
