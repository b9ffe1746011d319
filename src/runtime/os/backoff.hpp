#pragma once

#include <sched.h>

#include <climits>

#include "runtime/os/deadline.hpp"

namespace transduct::detail::os {

/// The start of a wait: spins for a few microseconds, then yields the core for longer than a
/// sleeping thread needs to wake. After that the caller should sleep.
class Backoff {
 public:
  void reset() { turns_ = 0; }

  /// Pauses after `looks` checks that found nothing to do. False once it is time to sleep.
  bool spin(int looks = 1) {
    // While yields let others run, the thread that we wait for may well need this core.
    thread_local bool shares_core = false;
    if (turns_ < spins && !shares_core) {
      turns_ += std::max(looks, 1);
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
      return true;
    }
    // Yielding to a busy program gives it the core for a whole time slice, whereas a sleeper gets
    // the core back on waking. So a thread whose yields keep being slow stops yielding for a while.
    thread_local Clock::time_point crowded_until;
    thread_local int penalty = 0;
    const Clock::time_point now = Clock::now();
    if (turns_ != spun) start_ = now;
    turns_ = spun;
    if (now < crowded_until) return now - start_ < crowded_spinning;
    if (now - start_ >= yielding) return false;
    sched_yield();
    const Clock::duration away = Clock::now() - now;
    shares_core = away > lone_yield;
    const bool slow = away > yielding;
    penalty = std::clamp(penalty + (slow ? slow_yield_penalty : -1), 0, crowded_penalty);
    if (penalty == crowded_penalty) crowded_until = now + crowded_for;
    return true;
  }

  /// How long nothing has happened. Only after `spin` has returned false.
  Clock::duration idle() const { return Clock::now() - start_; }

 private:
  static constexpr int spins = 64;
  static constexpr int spun = INT_MAX;          // The value of `turns_` once `start_` is set.
  static constexpr int slow_yield_penalty = 8;  // Each quick yield takes 1 off.
  static constexpr int crowded_penalty = 4 * slow_yield_penalty;
  static constexpr std::chrono::milliseconds yielding{1};
  static constexpr std::chrono::microseconds lone_yield{2};  // With no other thread to run.
  static constexpr std::chrono::microseconds crowded_spinning{20};
  static constexpr std::chrono::milliseconds crowded_for{50};

  int turns_ = 0;
  Clock::time_point start_;  // When the spinning ended.
};

}  // namespace transduct::detail::os
