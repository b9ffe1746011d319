#pragma once

#include <atomic>

#include "runtime/os/polling.hpp"

namespace transduct::detail {

/// A lock that is rarely contended. It costs one atomic exchange, where a mutex costs two.
class SpinLock {
 public:
  void lock() {
    if (!try_lock()) [[unlikely]] {
      contend();
    }
  }
  bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void contend() {
    for (unsigned attempt = 0; !try_lock(); ++attempt) os::back_off(attempt);
  }

  std::atomic<bool> held_{false};
};

}  // namespace transduct::detail
