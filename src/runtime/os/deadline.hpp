#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace transduct::detail::os {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// No wait sleeps longer than this, so that it sees deadlines, interruptions and lost wake-ups.
inline constexpr std::chrono::milliseconds longest_sleep{100};

/// Set by a caller whose calls can be interrupted, as Python's are by Ctrl-C. This thread's waits
/// call it between sleeps, with no lock held, and end if it throws.
inline thread_local void (*interruption_check)() = nullptr;

inline void check_interruption() {
  if (interruption_check != nullptr) interruption_check();
}

/// While it lives, this thread's waits call `check`. With null, nothing interrupts them.
class InterruptionScope {
 public:
  explicit InterruptionScope(void (*check)()) : outer_(std::exchange(interruption_check, check)) {}
  ~InterruptionScope() { interruption_check = outer_; }
  InterruptionScope(const InterruptionScope&) = delete;
  InterruptionScope& operator=(const InterruptionScope&) = delete;

 private:
  void (*outer_)();
};

/// When a wait gives up. The timeout may be infinite.
class Deadline {
 public:
  explicit Deadline(Seconds timeout) : timeout_(timeout) {}

  double seconds() const { return timeout_.count(); }
  bool passed() const { return Clock::now() - start_ >= timeout_; }

  /// The milliseconds that the next sleep may last. Throws if the caller was interrupted.
  int next_sleep() const {
    check_interruption();
    const Seconds left = timeout_ - (Clock::now() - start_);
    const Seconds sleep = std::clamp<Seconds>(left, Seconds::zero(), longest_sleep);
    return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(sleep).count());
  }

 private:
  Clock::time_point start_ = Clock::now();
  Seconds timeout_;
};

}  // namespace transduct::detail::os
