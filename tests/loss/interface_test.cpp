// The contract's phases, streams and errors.
#include <cmath>

#include "contract/batch.hpp"
#include "expect_error.hpp"

using namespace transduct;

namespace {

constexpr auto invalid = ErrorCode::invalid_argument;

/// Three utterances of (3, 2), so that targets is [3, 2].
Batch small_batch(bool packed = false, bool validate = true) {
  std::mt19937 random(1);
  Batch batch{.options = {.validate = validate}, .packed = packed, .integer_dtype = DType::int64};
  for (int b = 0; b < 3; ++b) batch.add(random, 3, 2);
  return batch;
}

struct Damage {
  Tensor Tensors::* tensor;
  int index;
  double value;
  const char *argument, *detail;
};

/// Each damages utterance 1 of `small_batch`.
constexpr Damage damages[] = {
    {&Tensors::targets, 3, 0, "targets", "blank"},
    {&Tensors::targets, 2, 5, "targets", "is 5"},
    {&Tensors::targets, 3, -1, "targets", "is -1"},
    {&Tensors::targets, 3, 0x1p32 + 1, "targets", "4294967297"},
    {&Tensors::target_lengths, 1, 3, "target_lengths", "3 labels"},
    {&Tensors::target_lengths, 1, -2, "target_lengths", "-2"},
    {&Tensors::logit_lengths, 1, -1, "logit_lengths", "-1"},
    {&Tensors::logit_lengths, 1, 0x1p40, "logit_lengths", "1099511627776"},
};

}  // namespace

TEST(Phases, RunApartAndBackwardRepeats) {
  Tensors tensors(small_batch());
  const RnntPlan plan = tensors.plan();
  RnntBuffers buffers = tensors.buffers();
  const auto untouched = tensors.gradient.bytes;
  plan.forward(buffers);
  EXPECT_TRUE(tensors.gradient.bytes == untouched);
  buffers.targets = buffers.logit_lengths = buffers.target_lengths = buffers.loss = nullptr;
  for (int pass = 0; pass < 2; ++pass) {
    tensors.gradient.bytes.assign(untouched.begin(), untouched.end());
    plan.backward(buffers);
    EXPECT_TRUE(tensors.matches_reference());
  }
}

TEST(Phases, LossAloneIsTheSameLoss) {
  Tensors both(small_batch()), alone(small_batch());
  both.run();
  RnntBuffers buffers = alone.buffers();
  buffers.gradient = nullptr;
  alone.plan().run(buffers);
  EXPECT_TRUE(alone.loss.bytes == both.loss.bytes);
}

TEST(Phases, PlanAndWorkspaceServeOtherLengthsOnAStream) {
  Batch other = small_batch();
  std::mt19937 random(2);
  other.samples.pop_back();
  other.add(random, 2, 0);
  Tensors first(small_batch()), second(other);
  const RnntPlan plan = first.plan();
  const Stream stream(device_under_test());
  RnntBuffers buffers = second.buffers();
  buffers.workspace = first.buffers().workspace;
  plan.run(first.buffers(), stream);
  plan.run(buffers, stream);
  stream.synchronize();
  EXPECT_TRUE(first.matches_reference());
  EXPECT_TRUE(second.matches_reference());
}

TEST(Errors, BadIntegersAreNamedBeforeAnythingIsWritten) {
  for (int variant = 0; variant < 6; ++variant) {
    for (const Damage& damage : damages) {
      Batch batch = small_batch(variant % 2 == 1);
      batch.host_integers = variant >= 2;
      Tensors tensors(batch);
      if (variant >= 4) tensors.logit_lengths.layout.device = device_under_test();
      (tensors.*damage.tensor).set(damage.index, damage.value);
      const Tensors before = tensors;
      EXPECT_TRUE(fails_with(invalid, {damage.argument, "utterance 1", damage.detail},
                             [&] { tensors.run(); }));
      EXPECT_TRUE(tensors.gradient.bytes == before.gradient.bytes);
      EXPECT_TRUE(tensors.loss.bytes == before.loss.bytes);
    }
  }
}

TEST(Errors, LengthsMustFitTheLogits) {
  Tensors padded(small_batch()), packed(small_batch(true)), narrow(small_batch());
  padded.logit_lengths.set(2, 4);
  EXPECT_TRUE(fails_with(invalid, {"logit_lengths", "4 frames"}, [&] { padded.run(); }));
  packed.logit_lengths.set(2, 4);
  EXPECT_TRUE(fails_with(invalid, {"27 rows", "need 30"}, [&] { packed.run(); }));
  narrow.logits.layout.shape[2] = narrow.gradient.layout.shape[2] = 2;
  EXPECT_TRUE(fails_with(invalid, {"target_lengths", "one more"}, [&] { narrow.run(); }));
}

TEST(Errors, WithoutValidationABadUtteranceIsNan) {
  for (int variant = 0; variant < 4; ++variant) {
    for (const Damage& damage : damages) {
      Batch batch = small_batch(variant % 2 == 1, false);
      batch.host_integers = variant >= 2;
      Tensors tensors(batch);
      (tensors.*damage.tensor).set(damage.index, damage.value);
      tensors.run();
      // A bad length leaves no way to tell a packed batch's utterances apart.
      const bool all_nan = batch.packed && damage.tensor != &Tensors::targets;
      for (const int b : {0, 1, 2}) {
        if (b == 1 || all_nan) {
          EXPECT_TRUE(std::isnan(tensors.loss.get(b)));
          for (const double x : tensors.gradient_of(b)) ASSERT_TRUE(std::isnan(x));
        } else {
          EXPECT_TRUE(tensors.matches_reference(b));
        }
      }
    }
  }
}

TEST(Errors, PlanningNamesTheArgument) {
  const auto refuses = [](ErrorCode code, std::initializer_list<const char*> words,
                          void (*damage)(RnntLayouts&)) {
    RnntLayouts layouts = Tensors(small_batch()).layouts();
    damage(layouts);
    return fails_with(code, words, [&] { const RnntPlan plan(layouts, 0); });
  };
  constexpr auto dtype = ErrorCode::invalid_dtype;
  using L = RnntLayouts;
  EXPECT_TRUE(refuses(dtype, {"logits", "int32"}, [](L& l) { l.logits.dtype = DType::int32; }));
  EXPECT_TRUE(
      refuses(dtype, {"targets", "float32"}, [](L& l) { l.targets.dtype = DType::float32; }));
  EXPECT_TRUE(
      refuses(dtype, {"gradient", "float16"}, [](L& l) { l.gradient = Layout{DType::float16}; }));
  EXPECT_TRUE(refuses(invalid, {"logits", "[3, 3, 3]"}, [](L& l) { l.logits.shape.pop_back(); }));
  EXPECT_TRUE(refuses(invalid, {"logits", "negative"}, [](L& l) { l.logits.shape[1] = -1; }));
  EXPECT_TRUE(refuses(invalid, {"logits", "limit"}, [](L& l) { l.logits.shape[1] = 1 << 25; }));
  EXPECT_TRUE(
      refuses(invalid, {"logits", "too large"}, [](L& l) { l.logits.strides[0] = INT64_MIN; }));
  EXPECT_TRUE(
      refuses(invalid, {"target_lengths", "[2]"}, [](L& l) { l.target_lengths.shape = {2}; }));
  EXPECT_TRUE(
      refuses(invalid, {"targets", "cuda:3"}, [](L& l) { l.targets.device = Device::cuda(3); }));
  EXPECT_TRUE(refuses(invalid, {"gradient", "share memory"}, [](L& l) {
    l.gradient = Layout{l.logits.dtype, l.logits.shape, {0, 15, 5, 1}, l.logits.device};
  }));
  const RnntLayouts good = Tensors(small_batch()).layouts();
  for (const int blank : {5, -6}) {
    EXPECT_TRUE(fails_with(invalid, {"blank is"}, [&] { const RnntPlan plan(good, blank); }));
  }
}

TEST(Errors, RunningChecksTheBuffers) {
  Tensors tensors(small_batch());
  const auto refuses = [&](const char* word, void (*damage)(RnntBuffers&)) {
    RnntBuffers buffers = tensors.buffers();
    damage(buffers);
    return fails_with(invalid, {word}, [&] { tensors.plan().run(buffers); });
  };
  using B = RnntBuffers;
  EXPECT_TRUE(refuses("logits is null", [](B& b) { b.logits = nullptr; }));
  EXPECT_TRUE(refuses("loss is null", [](B& b) { b.loss = nullptr; }));
  EXPECT_TRUE(refuses("workspace_size", [](B& b) { --b.workspace_size; }));
  EXPECT_TRUE(refuses("aligned", [](B& b) { b.workspace = static_cast<char*>(b.workspace) + 4; }));
  EXPECT_TRUE(refuses("overlaps", [](B& b) { b.logits = static_cast<float*>(b.gradient) + 1; }));
}
