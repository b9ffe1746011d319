#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace transduct::detail {

/// Waits a little: at first by yielding, later by sleeping.
inline void back_off(unsigned attempt) {
  constexpr unsigned yields = 200;
  constexpr std::chrono::microseconds nap{50};  // Linux's default timer slack.
  if (attempt < yields) return std::this_thread::yield();
  std::this_thread::sleep_for(nap);
}

/// A lock that is rarely contended. It costs one atomic exchange, where a mutex costs two.
class SpinLock {
 public:
  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      contend();
    }
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void contend() {
    for (unsigned attempt = 0; held_.exchange(true, std::memory_order_acquire); ++attempt) {
      back_off(attempt);
    }
  }

  std::atomic<bool> held_{false};
};

}  // namespace transduct::detail
