// The variants of the loss, on every back end.
#include <algorithm>
#include <cmath>

#include "contract/batch.hpp"
#include "contract/family.hpp"
#include "expect_error.hpp"

using namespace transduct;

namespace {

int pick(std::mt19937& random, int count) { return static_cast<int>(random() % count); }

}  // namespace

TEST(Variants, ReferenceEqualsTheSumOverAllPaths) {
  std::mt19937 random(20);
  for (int round = 0; round < 100; ++round) {
    Batch batch = random_variant(random, 6);
    const Sample& sample = batch.add(random, 1 + pick(random, 4), pick(random, 4));
    const Family family(sample, batch.symbols, batch.blank, batch.options);
    double sum = 0;
    for (const double score : family.path_scores()) sum += std::exp(score);
    EXPECT_NEAR(std::exp(-family.expected().cost), sum, 1e-12 * sum) << "round " << round;
  }
}

TEST(Variants, RandomBatchesMatchTheReference) {
  constexpr DType dtypes[] = {DType::float32, DType::float64, DType::bfloat16, DType::float16};
  std::mt19937 random(21);
  for (int round = 0; round < (is_slow_device() ? 60 : 300); ++round) {
    Batch batch = random_variant(random, round % 3 == 0 ? 6 : 6 + pick(random, 40));
    batch.dtype = dtypes[pick(random, 4)];
    batch.packed = pick(random, 2) == 0;
    batch.in_place = pick(random, 2) == 0;
    batch.host_integers = pick(random, 2) == 0;
    batch.padding = pick(random, 2);
    batch.order = static_cast<Order>(pick(random, 4));
    batch.options.clamp = pick(random, 4) == 0 ? 0.1 : -1;
    for (int b = 0; b < 3; ++b) {
      batch.upstream.push_back(b - 0.5);
      Sample& sample =
          batch.add(random, pick(random, b == 0 ? 24 : 6), pick(random, b == 0 ? 20 : 4), 2);
      const Family family(sample, batch.symbols, batch.blank, batch.options);
      for (std::size_t i = 0; i < sample.logits.size(); ++i) {
        if (!family.uses(static_cast<int>(i) / batch.symbols)) sample.logits[i] = NAN;
      }
      if (b == 2 && !sample.logits.empty()) {
        constexpr double odd[] = {NAN, HUGE_VAL, -HUGE_VAL, -HUGE_VAL};
        sample.logits[pick(random, static_cast<int>(sample.logits.size()))] = odd[pick(random, 4)];
      }
    }
    ASSERT_TRUE(is_right(batch)) << "round " << round;
  }
}

TEST(Variants, UnreachedCellsGetNoGradientAtColumnsOutsideTheSoftmax) {
  constexpr int symbols = 21, labels = 9;
  std::mt19937 random(25);
  for (const DType dtype : {DType::float32, DType::float64}) {
    for (const RnntOptions& options :
         {RnntOptions{.hat = true}, RnntOptions{.durations = {0, 1}}}) {
      Batch batch{.symbols = symbols, .options = options, .dtype = dtype, .is_variant = true};
      const int tokens = symbols - static_cast<int>(options.durations.size());
      // The first frame's cells are masked from column `first` on, so no path reaches the later
      // ones. HAT's blank and TDT's durations are then far above their rows' largest token.
      for (int first = 1; first < labels; ++first) {
        std::vector<double>& logits = batch.add(random, 2, labels).logits;
        for (int u = first; u <= labels; ++u) {
          const auto row = logits.begin() + std::ptrdiff_t{u} * symbols;
          std::fill(row + (options.hat ? 1 : 0), row + tokens, -HUGE_VAL);
        }
      }
      EXPECT_TRUE(is_right(batch)) << name_of(dtype) << (options.hat ? ", HAT" : ", TDT");
    }
  }
}

TEST(Variants, BestPathIsTheLikeliestOfAll) {
  std::mt19937 random(22);
  for (int round = 0; round < 30; ++round) {
    Batch batch = random_variant(random, 6);
    batch.dtype = DType::float64;
    const Sample sample = batch.add(random, 5, 3);
    batch.options.best_path = true;
    Tensors tensors(batch);
    std::vector<double> posteriors(6UL * 4 * 2);
    tensors.run();
    tensors.plan().read_lattices(tensors.buffers(),
                                 {.frames = 6, .columns = 4, .posteriors = posteriors.data()});
    double best = -HUGE_VAL;
    for (const double score :
         Family(sample, batch.symbols, batch.blank, batch.options).path_scores()) {
      best = std::max(best, score);
    }
    EXPECT_NEAR(std::exp(-tensors.loss.get(0)), std::exp(best), 1e-12 * std::exp(best));
    double labels = 0;
    for (std::size_t i = 0; i < posteriors.size(); ++i) {
      ASSERT_TRUE(posteriors[i] == 0 || posteriors[i] == 1);
      labels += i % 2 == 1 ? posteriors[i] : 0;
    }
    EXPECT_EQ(labels, best > -HUGE_VAL ? 3 : 0);
  }
}

TEST(Variants, PrunedLogitsEqualALatticeThatIsMaskedElsewhere) {
  constexpr int frames = 7, labels = 5, width = 3, symbols = 18;
  const std::vector<std::int32_t> starts{0, 0, 1, 1, 2, 3, 4};  // The last overhangs the lattice.
  std::mt19937 random(23);
  for (const auto topology : {Topology::regular, Topology::modified, Topology::constrained}) {
    Batch batch{.symbols = symbols, .options = {.topology = topology}, .dtype = DType::float64};
    Sample whole = batch.add(random, frames, labels);
    Tensors tensors(batch);
    tensors.logits = Tensor(batch.dtype, {1, frames, width, symbols}, Order::gaps, NAN);
    tensors.gradient = Tensor(batch.dtype, {1, frames, width, symbols}, Order::row_major, 7);
    std::vector<int> place(static_cast<std::size_t>(frames) * width * symbols, -1);
    for (int i = 0; i < static_cast<int>(whole.logits.size()); ++i) {
      const int t = i / symbols / (labels + 1), row = i / symbols % (labels + 1) - starts[t];
      if (row < 0 || row >= width) {
        whole.logits[i] = -HUGE_VAL;
        continue;
      }
      place[(t * width + row) * symbols + i % symbols] = i;
      tensors.logits.set((t * width + row) * symbols + i % symbols, whole.logits[i]);
    }
    RnntLayouts layouts = tensors.layouts();
    layouts.range_starts = Layout{DType::int32, {1, frames}, {}, device_under_test()};
    const RnntPlan plan(layouts, batch.blank, batch.options);
    RnntBuffers buffers = tensors.buffers();
    std::vector<std::byte> workspace(plan.workspace_size(), std::byte{0xFF});
    buffers.workspace = workspace.data();
    buffers.workspace_size = workspace.size();
    buffers.range_starts = starts.data();
    plan.run(buffers);
    const Expected expected = Family(whole, symbols, 0, batch.options).expected();
    EXPECT_NEAR(tensors.loss.get(0), expected.cost, 1e-11);
    for (int i = 0; i < static_cast<int>(place.size()); ++i) {
      ASSERT_NEAR(tensors.gradient.get(i), place[i] < 0 ? 0 : expected.gradient[place[i]], 1e-11);
    }
  }
}

TEST(Variants, BadOptionsAndWindowsAreNamed) {
  constexpr auto invalid = ErrorCode::invalid_argument;
  std::mt19937 random(24);
  const std::pair<RnntOptions, const char*> cases[] = {
      {{.durations = {1, -1}}, "durations"},
      {{.durations = {1, 1}}, "repeats"},
      {{.durations = {0}}, "all zero"},
      {{.big_blank_durations = {2}}, "columns below"},
      {{.hat = true, .durations = {1}}, "hat"},
      {{.fused_log_softmax = false, .hat = true}, "hat"},
      {{.fastemit_lambda = -1}, "fastemit_lambda"}};
  for (const auto& [options, word] : cases) {
    Batch batch;
    batch.add(random, 3, 2);
    batch.options = options;
    EXPECT_TRUE(fails_with(invalid, {word}, [&] { Tensors(batch).run(); }));
  }
  for (const bool on_host : {false, true}) {
    Batch batch{.host_integers = on_host, .windowed = true};
    batch.add(random, 4, 2).windows[1] = {3, 2};
    batch.add(random, 4, 2);
    EXPECT_TRUE(
        fails_with(invalid, {"windows", "label 1", "[3, 2]"}, [&] { Tensors(batch).run(); }));
    batch.options.validate = false;
    Tensors tensors(batch);
    tensors.run();
    EXPECT_TRUE(std::isnan(tensors.loss.get(0)));
    EXPECT_TRUE(tensors.matches_reference(1));
  }
}
