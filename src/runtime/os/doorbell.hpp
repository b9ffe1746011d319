#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <ctime>

#include "runtime/os/deadline.hpp"
#include "runtime/os/descriptor.hpp"

namespace transduct::detail::os {

/// A futex on which threads sleep until one of their bits is rung. Other processes may map it, and
/// the worst that they can do to it is to wake a sleeper early or late.
///
/// A sleeper arms the bits that it cares about, looks once more at what it waits for, and sleeps.
/// A waker changes that state and then rings. Both use sequentially consistent operations, so one
/// always sees the other, and ringing costs one load while nobody sleeps.
class Doorbell {
 public:
  struct Words {
    std::atomic<std::uint32_t> armed;
    std::atomic<std::uint32_t> epoch;
  };

  static constexpr std::uint32_t everything = ~0U;

  /// A sleeper that uses `poll` gives a `wakeup`, which is then signalled in place of the futex.
  explicit Doorbell(void* words, const Wakeup* wakeup = nullptr)
      : words_(static_cast<Words*>(words)), wakeup_(wakeup) {}

  void ring(std::uint32_t bits) const {
    if ((words_->armed.load() & bits) == 0) return;
    words_->armed.fetch_and(~bits);
    words_->epoch.fetch_add(1);
    if (wakeup_ != nullptr) return wakeup_->signal();
    syscall(SYS_futex, &words_->epoch, FUTEX_WAKE_BITSET, INT_MAX, nullptr, nullptr, bits);
  }

  void prefetch() const { __builtin_prefetch(words_); }

  /// Asks to be woken when one of `bits` is rung. Returns the epoch to give to `sleep`.
  std::uint32_t arm(std::uint32_t bits) const {
    const std::uint32_t epoch = words_->epoch.load();
    words_->armed.fetch_or(bits);
    return epoch;
  }

  /// Sleeps for at most `longest`, and not at all if the doorbell has woken anybody since `epoch`.
  /// It may also return early.
  void sleep(std::uint32_t epoch, std::uint32_t bits, Clock::duration longest) const {
    // The steady clock is CLOCK_MONOTONIC, against which this operation takes its deadline.
    const auto end = std::chrono::nanoseconds(Clock::now().time_since_epoch() + longest).count();
    const timespec deadline{end / std::nano::den, end % std::nano::den};
    syscall(SYS_futex, &words_->epoch, FUTEX_WAIT_BITSET, epoch, &deadline, nullptr, bits);
  }

 private:
  Words* words_;
  const Wakeup* wakeup_;
};

}  // namespace transduct::detail::os
