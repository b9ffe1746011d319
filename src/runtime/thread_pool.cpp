#include "runtime/thread_pool.hpp"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "runtime/observation.hpp"
#include "runtime/os/fork.hpp"

namespace transduct::detail::host {
namespace {

/// How long an idle thread spins before it sleeps: longer than the gap between two stages of one
/// call, but short enough not to take cores from another library's threads.
constexpr std::chrono::microseconds spin_time{100};

template <class Condition>
bool spin_until(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + spin_time;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

/// Never destroyed: its workers are detached and sleep until the process ends.
class ThreadPool {
 public:
  const unsigned generation = os::fork_generation();

  void run(int count, void (*body)(void*), void* argument) {
    // Another thread's job may be long, and this call may be cancelled before its turn comes.
    std::unique_lock turn(turn_, std::defer_lock);
    watch_until([&] { return turn.try_lock(); });
    if (!turn.owns_lock()) {
      if (should_stop()) return;
      turn.lock();
    }
    while (workers_ < count - 1 && start_worker()) ++workers_;
    body_ = body;
    argument_ = argument;
    unfinished_.store(count - 1, std::memory_order_relaxed);
    {
      const std::lock_guard lock(mutex_);
      unclaimed_.store(count - 1, std::memory_order_release);
    }
    posted_.notify_all();
    body(argument);   // Always one call on this thread, which alone may see a Ctrl-C.
    run_unclaimed();  // And those that no worker has woken for.
    wait(finished_, [&] { return unfinished_.load(std::memory_order_acquire) == 0; });
  }

 private:
  /// False if the system allows no more threads, when those that we have do the work.
  bool start_worker() try {
    std::thread([this] { serve(); }).detach();
    return true;
  } catch (const std::system_error&) {
    return false;
  }

  template <class Condition>
  void wait(std::condition_variable& signal, const Condition& condition) {
    if (spin_until(condition)) return;
    std::unique_lock lock(mutex_);
    signal.wait(lock, condition);
  }

  void run_unclaimed() {
    int left = unclaimed_.load(std::memory_order_relaxed);
    while (left > 0) {
      // A claim acquires the job's fields, and keeps them unchanged until it is counted finished.
      if (!unclaimed_.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) continue;
      body_(argument_);
      if (unfinished_.fetch_sub(1, std::memory_order_acq_rel) == 1) {
        const std::lock_guard lock(mutex_);
        finished_.notify_one();
      }
      left = unclaimed_.load(std::memory_order_relaxed);
    }
  }

  [[noreturn]] void serve() {
    while (true) {
      wait(posted_, [&] { return unclaimed_.load(std::memory_order_relaxed) > 0; });
      run_unclaimed();
    }
  }

  std::mutex turn_;
  int workers_ = 0;
  void (*body_)(void*) = nullptr;
  void* argument_ = nullptr;
  std::atomic<int> unclaimed_{0};
  std::atomic<int> unfinished_{0};
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
};

ThreadPool& this_process_pool() {
  static std::atomic<ThreadPool*> current{nullptr};
  ThreadPool* pool = current.load(std::memory_order_acquire);
  if (pool != nullptr && pool->generation == os::fork_generation()) return *pool;
  // A parent's pool is abandoned: its locks may be held by threads that the child lacks.
  auto fresh = std::make_unique<ThreadPool>();
  if (!current.compare_exchange_strong(pool, fresh.get())) return *pool;  // Another thread won.
  return *fresh.release();
}

}  // namespace

void run_on_own_threads(void*, int count, void (*body)(void*), void* argument) {
  this_process_pool().run(count, body, argument);
}

}  // namespace transduct::detail::host
