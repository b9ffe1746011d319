// Cancellation and named stages, on the CPU.
#include <atomic>
#include <chrono>
#include <thread>

#include "contract/joiner.hpp"
#include "expect_error.hpp"

using namespace transduct;

namespace {

/// Keeps the stages' names, and cancels once `cancel_in` has begun.
struct Watcher {
  std::string cancel_in{};
  std::vector<std::string> stages{};
  int open = 0;
  std::atomic<bool> cancel{false};

  Observer observer() {
    return {[](void* self) { return static_cast<Watcher*>(self)->cancel.load(); },
            [](void* self, const char* name) { static_cast<Watcher*>(self)->note(name); }, this};
  }

  void note(const char* name) {
    open += name != nullptr ? 1 : -1;
    if (name == nullptr) return;
    stages.emplace_back(name);
    if (name != cancel_in) return;
    cancel = true;
    std::this_thread::sleep_for(std::chrono::milliseconds(11));  // Until the next question is due.
  }
};

/// Cancels `plan.run` in each stage in turn, and returns the stages of a whole run.
template <class Plan, class Buffers>
std::vector<std::string> cancel_in_each_stage(const Plan& plan, Buffers buffers) {
  Watcher whole;
  buffers.observer = whole.observer();
  plan.run(buffers);
  for (const std::string& stage : whole.stages) {
    Watcher watcher{stage};
    buffers.observer = watcher.observer();
    const Stream stream(Device::cpu());
    plan.run(buffers, stream);
    EXPECT_TRUE(fails_with(ErrorCode::cancelled, {"cancelled"}, [&] { stream.synchronize(); }));
    EXPECT_EQ(watcher.open, 0);
    buffers.observer = {};
    if (&stage == &whole.stages.back()) {
      plan.backward(buffers);  // Forward was done, and its workspace is whole.
    } else {
      EXPECT_TRUE(
          fails_with(ErrorCode::invalid_argument, {"forward"}, [&] { plan.backward(buffers); }));
    }
  }
  return whole.stages;
}

Batch three_utterances() {
  std::mt19937 random(30);
  Batch batch{.symbols = 20};
  for (int b = 0; b < 3; ++b) batch.add(random, 70 + b, 12 - b);
  return batch;
}

}  // namespace

TEST(Observer, CancelsThePlainLossInAnyStageAndLeavesItUsable) {
  Tensors tensors(three_utterances());
  EXPECT_EQ(cancel_in_each_stage(tensors.plan(), tensors.buffers()),
            (std::vector<std::string>{"transduct::prepare", "transduct::scores",
                                      "transduct::lattice", "transduct::gradient"}));
  EXPECT_TRUE(tensors.matches_reference());
}

TEST(Observer, CancelsTheFusedLossInAnyStageAndLeavesItUsable) {
  std::mt19937 random(31);
  constexpr DType single = DType::float32;
  Joiner joiner(random, three_utterances(), 8, {single, single, single, single});
  EXPECT_EQ(cancel_in_each_stage(joiner.plan(), joiner.buffers()).back(),
            "transduct::joiner_backward");
  EXPECT_TRUE(joiner.matches_reference(2e-5));
}
