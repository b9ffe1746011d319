// The contract suite on the CPU, and what only the CPU back end promises.
#include <cfenv>
#include <future>

#include "contract/joiner.hpp"
#include "expect_error.hpp"
#include "transduct/threads.hpp"

using namespace transduct;

Device device_under_test() { return Device::cpu(); }
bool is_slow_device() { return false; }

TEST(Cpu, ThreadCountAndRoundingModeChangeNoBit) {
  std::mt19937 random(3);
  for (const int symbols : {28, 133}) {
    Batch batch{.symbols = symbols, .upstream = {-1, 2, 1, 1, 1}};
    for (int b = 0; b < 5; ++b) batch.add(random, 30 + b, 30 - 5 * b, 6);
    const Tensors fresh(batch);
    Tensors first = fresh;
    set_num_threads(1);
    first.run();
    EXPECT_TRUE(first.matches_reference());
    for (const int threads : {2, 3, 16}) {
      Tensors again = fresh;
      set_num_threads(threads);
      std::fesetround(FE_UPWARD);
      again.run();
      EXPECT_EQ(std::fegetround(), FE_UPWARD);
      std::fesetround(FE_TONEAREST);
      EXPECT_TRUE(again.loss.bytes == first.loss.bytes);
      EXPECT_TRUE(again.gradient.bytes == first.gradient.bytes);
    }
  }
  set_num_threads(2);
}

TEST(Cpu, VariantsAndTheFusedJoinerRepeatBitForBit) {
  std::mt19937 random(6);
  constexpr DType single = DType::float32;
  for (int round = 0; round < 6; ++round) {
    Batch batch = random_variant(random, 20);
    for (int b = 0; b < 3; ++b) batch.add(random, 50 + b, 20 - b, 4);
    Tensors first(batch), again(batch);
    set_num_threads(1);
    first.run();
    set_num_threads(3);
    again.run();
    EXPECT_TRUE(again.loss.bytes == first.loss.bytes &&
                again.gradient.bytes == first.gradient.bytes);

    batch.options.big_blank_durations.clear();
    Joiner joiner(random, batch, 20, {single, single, single, single}), other = joiner;
    joiner.run();
    other.run();
    for (int k = 0; k < 4; ++k) EXPECT_TRUE(joiner.gradients[k].bytes == other.gradients[k].bytes);
  }
  set_num_threads(2);
}

TEST(Cpu, RunReturnsAtOnceAndChecksInStreamOrder) {
  std::mt19937 random(4);
  Batch batch;
  batch.add(random, 3, 2);
  Tensors tensors(batch);
  const Stream stream(Device::cpu());
  std::promise<void> gate;
  // The work owns its future, since the promise is destroyed first if `run` throws.
  stream.launch([&tensors, opened = gate.get_future().share()] {
    opened.wait();
    tensors.targets.set(0, 9);
  });
  tensors.plan().run(tensors.buffers(), stream);
  gate.set_value();
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"is 9"}, [&] { stream.synchronize(); }));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"forward"},
                         [&] { tensors.plan().backward(tensors.buffers()); }));
}

TEST(Cpu, LayoutChangesNoBit) {
  std::mt19937 random(5);
  for (const int symbols : {5, 28, 300}) {
    Batch batch{.symbols = symbols};
    batch.add(random, 6, 9, 8);
    batch.add(random, 3, 18);
    Tensors plain(batch);
    plain.run();
    for (const Order order : {Order::gaps, Order::transposed, Order::reversed}) {
      batch.order = order;
      batch.packed = random() % 2 == 0;
      batch.padding = static_cast<int>(random() % 3);
      Tensors other(batch);
      other.run();
      EXPECT_TRUE(other.loss.bytes == plain.loss.bytes);
      for (const int b : {0, 1}) EXPECT_TRUE(other.gradient_of(b) == plain.gradient_of(b));
    }
  }
}
