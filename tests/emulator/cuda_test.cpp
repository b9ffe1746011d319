// The contract suite on the emulated CUDA back end, and what only that back end promises.
#include <cuda_runtime.h>
#include <nvtx3/nvToolsExt.h>

#include "contract/joiner.hpp"
#include "emulator/streams.hpp"
#include "expect_error.hpp"

using namespace transduct;

// Not the current device, so that every test shows that work goes to the tensors' own.
Device device_under_test() { return Device::cuda(1); }
bool is_slow_device() { return true; }

namespace {

Batch two_utterances(bool validate, bool host_integers, unsigned seed = 5) {
  std::mt19937 random(seed);
  Batch batch{.symbols = 28, .options = {.validate = validate}, .host_integers = host_integers};
  batch.add(random, 9, 40);
  batch.add(random, 2 + static_cast<int>(seed), 3);
  return batch;
}

}  // namespace

TEST(Cuda, TakesFourLaunchesAndWaitsOnlyToValidateDeviceIntegers) {
  const Stream stream(device_under_test());
  for (const bool validate : {false, true}) {
    for (const bool on_host : {false, true}) {
      Tensors tensors(two_utterances(validate, on_host));
      emulator::counts = {};
      tensors.plan().run(tensors.buffers(), stream);
      EXPECT_EQ(emulator::counts.launches, on_host ? 5 : 4);
      EXPECT_EQ(emulator::counts.waits, validate && !on_host ? 1 : 0);
      EXPECT_EQ(tensors.loss.get(0), 7) << "it has not run yet";
      stream.synchronize();
      EXPECT_TRUE(tensors.matches_reference());
    }
  }
  int current = -1;
  cudaGetDevice(&current);
  EXPECT_EQ(current, 0);
}

TEST(Cuda, CapturedRunReplaysOnNewDataAndNeverWaits) {
  const Stream stream(device_under_test());
  Tensors tensors(two_utterances(true, false));
  const auto replay = emulator::capture(stream.cuda_handle(), [&] {
    tensors.plan().run(tensors.buffers(), Stream::wrap_cuda(stream.cuda_handle(), 1));
  });
  replay();
  EXPECT_TRUE(tensors.matches_reference());

  Tensors other(two_utterances(true, false, 6));
  other.targets.set(0, 99);
  tensors.batch = other.batch;
  for (const auto input : {&Tensors::logits, &Tensors::targets, &Tensors::logit_lengths}) {
    std::copy((other.*input).bytes.begin(), (other.*input).bytes.end(),
              (tensors.*input).bytes.begin());
  }
  replay();
  EXPECT_TRUE(std::isnan(tensors.loss.get(0)));
  EXPECT_TRUE(tensors.matches_reference(1));
}

TEST(Cuda, FusedJoinerWaitsOnlyToValidateAndReplaysWithFreshMasks) {
  const Stream stream(device_under_test());
  std::mt19937 random(8);
  constexpr DType single = DType::float32;
  for (const bool validate : {true, false}) {
    Joiner joiner(random, two_utterances(validate, false), 5, {single, single, single, single});
    joiner.options.dropout = 0.25;
    JointBuffers buffers = joiner.buffers();
    buffers.seed_offset = &joiner.seed;
    joiner.plan().forward(buffers, stream);
    emulator::counts = {};
    joiner.plan().backward(buffers, stream);
    EXPECT_EQ(emulator::counts.waits, validate ? 1 : 0);
    stream.synchronize();
    EXPECT_TRUE(joiner.matches_reference(1e-5));

    const auto replay = emulator::capture(stream.cuda_handle(), [&] {
      joiner.plan().run(buffers, Stream::wrap_cuda(stream.cuda_handle(), 1));
    });
    joiner.seed = 9;
    replay();
    EXPECT_TRUE(joiner.matches_reference(1e-5));

    std::fill(joiner.workspace.begin(), joiner.workspace.end(), std::byte{0x7F});
    joiner.plan().backward(buffers);
    for (Tensor& gradient : joiner.gradients) EXPECT_TRUE(std::isnan(gradient.get(0)));
  }
}

TEST(Cuda, FusedForwardThatFailsLeavesNoEarlierResult) {
  std::mt19937 random(9);
  constexpr DType single = DType::float32;
  Joiner joiner(random, two_utterances(true, false), 5, {single, single, single, single});
  joiner.run();
  joiner.integers.targets.set(0, 99);
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"99"}, [&] { joiner.run(); }));
  joiner.plan().backward(joiner.buffers());
  EXPECT_TRUE(std::isnan(joiner.gradients[2].get(0)));
}

TEST(Cuda, StagesAreNvtxRanges) {
  Tensors tensors(two_utterances(true, false));
  emulator::nvtx_calls.clear();
  tensors.run();
  ASSERT_EQ(emulator::nvtx_calls.size(), 8);
  EXPECT_STREQ(emulator::nvtx_calls[4], "transduct::lattice");
  EXPECT_EQ(emulator::nvtx_calls[5], nullptr);
}

TEST(Cuda, WaitForABusyStreamCanBeCancelled) {
  const Stream stream(device_under_test());
  Tensors tensors(two_utterances(true, false));
  RnntBuffers buffers = tensors.buffers();
  int questions = 0;
  buffers.observer = {.cancelled = [](void* count) { return ++*static_cast<int*>(count) > 1; },
                      .context = &questions};
  EXPECT_TRUE(fails_with(ErrorCode::cancelled, {}, [&] { tensors.plan().run(buffers, stream); }));
  tensors.plan().run(tensors.buffers(), stream);
  stream.synchronize();
  EXPECT_TRUE(tensors.matches_reference());
}

TEST(Cuda, ThreadOrderChangesNoBit) {
  Tensors first(two_utterances(true, false)), again = first;
  first.run();
  again.run();
  EXPECT_TRUE(first.loss.bytes == again.loss.bytes);
  EXPECT_TRUE(first.gradient.bytes == again.gradient.bytes);
}

TEST(Cuda, MoreUtterancesThanThreadsAndMoreColumnsThanThreads) {
  std::mt19937 random(7);
  Batch many{.packed = true, .host_integers = true}, wide{.dtype = DType::float64};
  for (int b = 0; b < 300; ++b) many.add(random, b % 3, b % 4);
  EXPECT_TRUE(is_right(many));
  wide.add(random, 3, 330);
  EXPECT_TRUE(is_right(wide));
}

TEST(Cuda, BackwardWithoutForwardGivesNan) {
  for (const bool packed : {false, true}) {
    Batch batch = two_utterances(true, false);
    batch.packed = packed;
    Tensors tensors(batch);
    tensors.plan().backward(tensors.buffers());
    for (const double x : tensors.gradient_of(1)) ASSERT_TRUE(std::isnan(x));
  }
}

TEST(Cuda, StreamsAndEventsOrderWork) {
  const Stream a(Device::cuda(0)), b(Device::cuda(1));
  int written = 0, read = 0;
  a.launch([&] { written = 7; });
  const Event event = a.record();
  b.wait(event);
  b.launch([&] { read = written; });
  b.launch([] { throw Error(ErrorCode::runtime, "queued"); });
  EXPECT_FALSE(event.done());
  EXPECT_TRUE(fails_with(ErrorCode::runtime, {"queued"}, [&] { b.synchronize(); }));
  EXPECT_EQ(read, 7);
  EXPECT_TRUE(event.done());
}

TEST(Cuda, WrongDevicesAndFailedLaunchesAreNamed) {
  constexpr auto invalid = ErrorCode::invalid_argument;
  Tensors tensors(two_utterances(true, false));
  const Stream elsewhere(Device::cuda(0));
  const auto run_on = [&](const Stream& stream) { tensors.plan().run(tensors.buffers(), stream); };
  EXPECT_TRUE(fails_with(invalid, {"cuda:2"}, [] { const Stream stream(Device::cuda(2)); }));
  EXPECT_TRUE(fails_with(invalid, {"stream is on cuda:0"}, [&] { run_on(elsewhere); }));
  EXPECT_TRUE(fails_with(ErrorCode::runtime, {"prepare kernel failed"},
                         [&] { run_on(Stream::wrap_cuda(elsewhere.cuda_handle(), 1)); }));
}
