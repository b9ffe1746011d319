// Waiting for something that can't wake the waiter.
#pragma once

#include <thread>

#include "runtime/os/deadline.hpp"

namespace transduct::detail::os {

/// Waits a little: at first by yielding, later by sleeping.
inline void back_off(unsigned attempt) {
  constexpr unsigned yields = 200;
  constexpr std::chrono::microseconds nap{50};  // Linux's default timer slack.
  if (attempt < yields) return std::this_thread::yield();
  std::this_thread::sleep_for(nap);
}

/// Returns once `is_done()`, or throws if the caller is interrupted. It must hold no lock.
template <class IsDone>
void poll_until(const IsDone& is_done) {
  Deadline next_check(longest_sleep);
  for (unsigned attempt = 0; !is_done(); ++attempt) {
    back_off(attempt);
    if (!next_check.passed()) continue;
    check_interruption();
    next_check = Deadline(longest_sleep);
  }
}

}  // namespace transduct::detail::os
