// A transfer makes progress only while some thread calls `advance` on its queue. This file has the
// loop that every waiting thread runs, and the background thread that runs it for transfers that
// nobody is waiting for. runtime/os/doorbell.hpp explains arming, ringing and epochs.
#pragma once

#include <cmath>
#include <mutex>
#include <thread>

#include "comm/channel/transfer_queue.hpp"
#include "comm/system/os.hpp"

namespace transduct::detail::comm {

/// While data moves, timeouts are still checked this often, so that a busy queue can't hide them.
inline constexpr unsigned moves_between_inspections = 1024;

/// Returns how long to sleep after `idle` without progress. Devices and timeouts ring no doorbell,
/// so the sleep is a fraction of the wait so far, and noticing them late adds at most that
/// fraction.
inline Clock::duration sleep_after(Clock::duration idle, bool waits_for_device) {
  constexpr int fraction = 8;
  constexpr Clock::duration longest_for_device = std::chrono::milliseconds(1);
  constexpr Clock::duration shortest_for_peer = std::chrono::milliseconds(5);
  if (waits_for_device) return std::min(idle / fraction, longest_for_device);
  return std::clamp<Clock::duration>(idle / fraction, shortest_for_peer, longest_sleep);
}

/// Advances queues until `done()`. When nothing moves, the thread spins, then yields, and then
/// sleeps on the rank's doorbell, until the bit of one of its queues or one of `other_bits` is
/// rung.
///
/// `for_queues` calls its argument with each queue. Before the thread sleeps, it calls `check`,
/// which ends the wait if it throws, and then each queue's `inspect`, which enforces the timeout.
/// With `count_unreached`, as during closing, the timeout runs even for a transfer that nobody
/// awaits or that its stream has not reached yet.
template <class ForQueues, class Done, class Check = void (*)()>
void progress_until(const Doorbell& doorbell, const ForQueues& for_queues, const Done& done,
                    std::uint32_t other_bits = 0, bool count_unreached = false,
                    Check check = check_interruption) {
  Backoff backoff;
  for (unsigned moves = 0; !done();) {
    bool moved = false;
    int looks = 0;
    for_queues([&](auto& queue) {
      moved |= queue.advance();
      ++looks;
    });
    if (moved) {
      backoff.reset();
      ++moves;
      if (moves % moves_between_inspections != 0) continue;
    } else if (backoff.spin(looks)) {
      continue;
    }
    check();

    // The bits are armed before the queues are inspected, so that no later change is missed.
    // `for_queues` may skip a queue that has no work yet. A thread that gives such a queue work
    // rings the bit `new_work`, which the caller must then have put in `other_bits`.
    std::uint32_t bits = other_bits;
    std::uint32_t epoch = 0;
    if (!moved) epoch = doorbell.arm(bits);
    bool needs_polling = false;
    for_queues([&](auto& queue) {
      bits |= queue.doorbell_bit();
      if (!moved) doorbell.arm(queue.doorbell_bit());
      const TransferQueue::Inspection inspection = queue.inspect(count_unreached);
      moved |= inspection.moved;
      needs_polling |= inspection.needs_polling;
    });
    if (moved) {
      backoff.reset();
    } else if (!done()) {
      doorbell.sleep(epoch, bits, sleep_after(backoff.idle(), needs_polling));
    }
  }
}

/// Advances the transfers that must go on even if no thread waits for them: those of device memory,
/// and those that are started now and awaited later. The thread never calls a device's driver. So
/// even while another thread blocks the driver, a transfer ends or times out, and the stream that
/// waits for it goes on.
///
/// A caller that waits for such a transfer takes over the thread's work, which saves two wake-ups
/// and a core. Since most callers wait at once, the thread leaves a new host transfer alone for a
/// moment.
///
/// `Queues` is a Connector or a Matcher. It has the rank's `doorbell()`, and
/// `for_background_queues`, which visits the queues that have such transfers.
template <class Queues>
class ProgressThread {
 public:
  explicit ProgressThread(Queues& queues) : queues_(queues) {}
  ~ProgressThread() { stop(); }

  /// Starts the thread, unless it has been started. Call this before pushing a background transfer.
  void start() {
    std::call_once(starting_, [&] { thread_ = std::thread([this] { run(); }); });
  }

  /// Tells the thread that a background transfer has been pushed. If `urgent`, the thread starts on
  /// it at once.
  void announce(bool urgent) {
    if (urgent) urgent_ = true;
    ++announcements_;
    queues_.doorbell().ring(doorbell_bits::new_work | (urgent ? doorbell_bits::urgent_work : 0));
  }

  /// Does the thread's work on the calling thread until `done()`. Ringing `bit` wakes the caller to
  /// check that.
  template <class Done>
  void take_over_until(std::uint32_t bit, const Done& done) {
    struct HandBack {
      ProgressThread& progress;
      ~HandBack() { progress.hand_back(); }
    };
    ++waits_;
    ++waiting_callers_;
    const HandBack at_exit{*this};
    std::optional<Deadline> next_check;
    work(bit, done, [&] {
      if (!next_check) next_check.emplace(between_checks);
      if (!next_check->passed()) return;
      hand_back_and_check_interruption();
      next_check.emplace(between_checks);
    });
  }

  /// Takes over until `transfer` is done, and throws its failure. Returns false if `limit` passes
  /// first.
  bool wait(Transfer& transfer, std::uint32_t bit, Seconds limit) {
    if (!transfer.done) {
      const Deadline deadline(limit);
      const bool limited = std::isfinite(limit.count());
      take_over_until(bit, [&] { return transfer.done || (limited && deadline.passed()); });
      if (!transfer.done) return false;
    }
    if (transfer.failure) transfer.failure->report();
    return true;
  }

  /// Stops and joins the thread, for good.
  void stop() {
    std::call_once(starting_, [] {});  // This waits for a `start` under way, and disables others.
    std::call_once(stopping_, [&] {
      stopped_ = true;
      queues_.doorbell().ring(Doorbell::everything);
      if (thread_.joinable()) thread_.join();
    });
  }

 private:
  bool has_work() const {
    bool any = false;
    queues_.for_background_queues([&](auto&) { any = true; });
    return any;
  }

  /// Ends a caller's takeover, and wakes the thread if work is left.
  void hand_back() {
    --waiting_callers_;
    if (has_work()) queues_.doorbell().ring(doorbell_bits::new_work);
  }

  /// Checks for Ctrl-C. The check may block, as Python's does for the GIL, so the thread does the
  /// work meanwhile.
  void hand_back_and_check_interruption() {
    if (os::interruption_check == nullptr) return;
    struct Return {
      ProgressThread& progress;
      ~Return() { ++progress.waiting_callers_; }
    };
    hand_back();
    const Return back{*this};
    check_interruption();
  }

  template <class Done, class Check = void (*)()>
  void work(std::uint32_t bit, const Done& done, Check check = check_interruption) {
    progress_until(
        queues_.doorbell(), [&](const auto& visit) { queues_.for_background_queues(visit); }, done,
        bit | doorbell_bits::new_work, /*count_unreached=*/false, check);
  }

  void run() {
    const Doorbell& doorbell = queues_.doorbell();
    const auto is_needed = [&] { return !stopped_ && waiting_callers_ == 0 && has_work(); };
    for (std::uint64_t seen = 0; !stopped_;) {
      if (const std::uint64_t announced = announcements_; announced != seen) {
        // While calls keep coming, the thread wakes by a timer and leaves `new_work` unarmed, so
        // that announcing a transfer needs no system call. If some caller has begun to wait during
        // that sleep, the thread leaves the work to the callers for another round.
        seen = announced;
        const std::uint64_t waits = waits_;
        const std::uint32_t epoch = doorbell.arm(doorbell_bits::urgent_work);
        if (!urgent_.exchange(false)) doorbell.sleep(epoch, doorbell_bits::urgent_work, moment);
        if (waits_ == waits) work(0, [&] { return !is_needed(); });
      } else if (is_needed()) {
        work(0, [&] { return !is_needed(); });
      } else {
        const std::uint32_t epoch = doorbell.arm(doorbell_bits::new_work);
        if (announcements_ == seen && !is_needed() && !stopped_) {
          doorbell.sleep(epoch, doorbell_bits::new_work, idle_sleep);
        }
      }
    }
  }

  /// How long a new host transfer is left for its caller to wait for.
  static constexpr std::chrono::milliseconds moment{1};
  /// A caller checks for interruption only this often, because each check wakes the thread.
  static constexpr std::chrono::milliseconds between_checks{20};
  /// How long the thread sleeps when it has no work. This timer only guards against a lost wake-up.
  static constexpr std::chrono::seconds idle_sleep{1};

  Queues& queues_;
  std::atomic<std::uint64_t> announcements_{0};
  std::atomic<bool> urgent_{false};
  std::atomic<int> waiting_callers_{0};
  /// Counts the takeovers that have begun so far.
  std::atomic<std::uint64_t> waits_{0};
  std::atomic<bool> stopped_{false};
  std::once_flag starting_;
  std::once_flag stopping_;
  std::thread thread_;
};

}  // namespace transduct::detail::comm
