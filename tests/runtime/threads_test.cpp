#include <algorithm>
#include <atomic>
#include <latch>
#include <thread>
#include <vector>

#include "expect_error.hpp"
#include "in_child.hpp"
#include "runtime/observation.hpp"
#include "runtime/parallel.hpp"

using namespace transduct;
using detail::parallel_tasks;

namespace {

bool runs_each_task_once(int count) {
  std::vector<int> runs(count);
  parallel_tasks(count, [&](std::int64_t i) { ++runs[i]; });
  parallel_tasks(count, [&](std::int64_t i) { ++runs[i]; }, detail::Schedule::in_shares);
  return std::count(runs.begin(), runs.end(), 2) == count;
}

/// Returns only if three tasks run at the same time.
bool three_tasks_meet() {
  std::latch all(3);
  parallel_tasks(3, [&](std::int64_t) { all.arrive_and_wait(); });
  return true;
}

}  // namespace

TEST(Threads, RunEachTaskOnce) {
  for (const int threads : {1, 2, 7}) {
    set_num_threads(threads);
    for (int count = 0; count < 200; ++count) ASSERT_TRUE(runs_each_task_once(count));
  }
}

TEST(Threads, ServeConcurrentCallers) {
  set_num_threads(3);
  std::atomic<int> good{0};
  std::vector<std::thread> callers(4);
  for (auto& caller : callers) {
    caller = std::thread([&] {
      for (int i = 0; i < 100; ++i) good += runs_each_task_once(i);
    });
  }
  for (auto& caller : callers) caller.join();
  EXPECT_EQ(good, 400);
}

TEST(Threads, WorkAfterFork) {
  if (!can_fork_with_threads) GTEST_SKIP();
  set_num_threads(3);
  ASSERT_TRUE(three_tasks_meet());
  EXPECT_TRUE(holds_in_child(three_tasks_meet));
}

TEST(Threads, HostCanLendItsOwn) {
  set_num_threads(4);
  int asked = 0;
  set_parallel_for(
      [](void* context, int count, void (*body)(void*), void* argument) {
        *static_cast<int*>(context) += count;
        for (int i = 0; i < count; ++i) body(argument);
      },
      &asked);
  EXPECT_TRUE(runs_each_task_once(100));
  if (can_fork_with_threads) {
    EXPECT_TRUE(holds_in_child(three_tasks_meet));
  }
  set_parallel_for(nullptr, nullptr);
  EXPECT_TRUE(runs_each_task_once(100));
  EXPECT_EQ(asked, 8);
}

TEST(Threads, IdleCallerCancelsAWorkersLongTask) {
  set_num_threads(2);
  static const std::thread::id caller = std::this_thread::get_id();
  static std::atomic<bool> caller_is_done{false};
  // As under Python: only the caller's thread can tell, and its handler calls us in turn.
  detail::Observation observation({.cancelled = [](void*) {
    return std::this_thread::get_id() == caller && caller_is_done && runs_each_task_once(9);
  }});
  std::latch both(2);
  EXPECT_TRUE(fails_with(ErrorCode::cancelled, {}, [&] {
    parallel_tasks(2, [&](std::int64_t) {
      both.arrive_and_wait();
      if (std::this_thread::get_id() == caller) return caller_is_done.store(true);
      while (!detail::should_stop()) std::this_thread::yield();
    });
  }));
}

TEST(Threads, TakeOverTheShareOfOneThatIsBusy) {
  set_num_threads(2);
  std::latch others(9);
  const auto task = [&](std::int64_t i) { i == 0 ? others.wait() : others.count_down(); };
  parallel_tasks(10, task, detail::Schedule::in_shares);
  EXPECT_TRUE(others.try_wait());
}

TEST(Threads, CountIsChecked) {
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"count is 0"}, [] { set_num_threads(0); }));
}
