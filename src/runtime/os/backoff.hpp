#pragma once

#include <sched.h>

#include "runtime/os/deadline.hpp"

namespace transduct::detail::comm {

/// The start of a wait: spins for a few microseconds, then offers the core to other ranks for
/// longer than a sleeping peer needs to wake. After that the caller should sleep.
class Backoff {
 public:
  void reset() { turns_ = 0; }

  /// Lets a moment pass after a number of fruitless `looks`. False once it is time to sleep.
  bool spin(int looks = 1) {
    if (turns_ < spins) {
      turns_ += std::max(looks, 1);
      if (turns_ >= spins) start_ = Clock::now();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
      return true;
    }
    // A busy program that is offered the core keeps it for a whole time slice, whereas a sleeper
    // gets it back on waking. So a thread that keeps losing slices makes no offers for a while.
    thread_local Clock::time_point crowded_until;
    thread_local int losses = 0;
    const Clock::time_point now = Clock::now();
    if (now < crowded_until) return now - start_ < crowded_spinning;
    if (now - start_ >= yielding) return false;
    sched_yield();
    const bool lost = Clock::now() - now > yielding;
    losses = std::clamp(losses + (lost ? one_loss : -1), 0, 4 * one_loss);
    if (losses == 4 * one_loss) crowded_until = now + crowded_for;
    return true;
  }

  /// How long nothing has happened. Only after `spin` has returned false.
  Clock::duration idle() const { return Clock::now() - start_; }

 private:
  static constexpr int spins = 64;
  static constexpr int one_loss = 8;  // Forgiven after as many offers that cost nothing.
  static constexpr std::chrono::milliseconds yielding{1};
  static constexpr std::chrono::microseconds crowded_spinning{20};
  static constexpr std::chrono::milliseconds crowded_for{50};

  int turns_ = 0;
  Clock::time_point start_;
};

}  // namespace transduct::detail::comm
