#pragma once

#include <cmath>
#include <mutex>
#include <thread>

#include "comm/channel/lane.hpp"
#include "comm/system/os.hpp"

namespace transduct::detail::comm {

/// While data moves, timeouts are still checked this often, so that a busy lane can't hide them.
inline constexpr unsigned moves_between_inspections = 1024;

/// How long to sleep after `idle` without progress. Devices and deadlines ring no bell, so the
/// sleep is a fraction of the wait so far, and noticing them late adds at most that fraction.
inline Clock::duration sleep_after(Clock::duration idle, bool waits_for_device) {
  constexpr int fraction = 8;
  constexpr Clock::duration longest_for_device = std::chrono::milliseconds(1);
  constexpr Clock::duration shortest_for_peer = std::chrono::milliseconds(5);
  if (waits_for_device) return std::min(idle / fraction, longest_for_device);
  return std::clamp<Clock::duration>(idle / fraction, shortest_for_peer, longest_sleep);
}

/// Advances lanes until `done()`: spinning at first, then asleep on the rank's bell. `for_lanes`
/// calls its argument with each lane. The lanes' bits of the bell wake it, and so do `other_bits`.
/// `check` is called before each sleep, and ends the wait if it throws.
template <class ForLanes, class Done, class Check = void (*)()>
void drive(const Bell& bell, const ForLanes& for_lanes, const Done& done,
           std::uint32_t other_bits = 0, bool impatient = false, Check check = check_interruption) {
  Backoff backoff;
  for (unsigned moves = 0; !done();) {
    bool moved = false;
    int looks = 0;
    for_lanes([&](auto& lane) {
      moved |= lane.advance();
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

    // Arm before inspecting. Whoever queues on another lane after this rings `new_work`.
    std::uint32_t bits = other_bits;
    std::uint32_t epoch = 0;
    if (!moved) epoch = bell.arm(bits);
    bool needs_polling = false;
    for_lanes([&](auto& lane) {
      bits |= lane.bell_bit();
      if (!moved) bell.arm(lane.bell_bit());
      const Lane::Outlook outlook = lane.inspect(impatient);
      moved |= outlook.moved;
      needs_polling |= outlook.needs_polling;
    });
    if (moved) {
      backoff.reset();
    } else if (!done()) {
      bell.sleep(epoch, bits, sleep_after(backoff.idle(), needs_polling));
    }
  }
}

/// Moves the transfers that no stream's worker and no caller is bound to: those of device memory,
/// and those that are started now and awaited later.
///
/// A caller that waits for one takes the thread's place, which saves two wake-ups and a core. Since
/// most callers wait at once, the thread leaves new host transfers alone for a moment. It never
/// calls a device's driver, so it releases a held stream in time whatever other threads do.
///
/// `Lanes` has the rank's `bell()`, and `for_background_lanes`, which visits those with such work.
template <class Lanes>
class Progress {
 public:
  explicit Progress(Lanes& lanes) : lanes_(lanes) {}
  ~Progress() { stop(); }

  /// Starts the thread, once. Call it before pushing a background transfer.
  void start() {
    std::call_once(starting_, [&] { thread_ = std::thread([this] { run(); }); });
  }

  /// Tells the thread that a background transfer has been pushed.
  void announce(bool urgent) {
    if (urgent) urgent_ = true;
    ++announcements_;
    lanes_.bell().ring(bell_bits::new_work | (urgent ? bell_bits::urgent_work : 0));
  }

  /// Does the thread's work until `done()`, which is also checked when `bit` is rung.
  template <class Done>
  void stand_in(std::uint32_t bit, const Done& done) {
    struct Relief {
      Progress& progress;
      ~Relief() { progress.step_aside(); }
    };
    ++waits_;
    ++stand_ins_;
    const Relief relief{*this};
    std::optional<Deadline> next_check;
    work(bit, done, [&] {
      if (!next_check) next_check.emplace(between_checks);
      if (!next_check->passed()) return;
      check_interruption_aside();
      next_check.emplace(between_checks);
    });
  }

  /// Stands in until `transfer` is done, and throws its failure. False if `limit` passes first.
  bool wait(Transfer& transfer, std::uint32_t bit, Seconds limit) {
    if (!transfer.done) {
      const Deadline deadline(limit);
      const bool limited = std::isfinite(limit.count());
      stand_in(bit, [&] { return transfer.done || (limited && deadline.passed()); });
      if (!transfer.done) return false;
    }
    if (transfer.failure) transfer.failure->report();
    return true;
  }

  void stop() {
    std::call_once(starting_, [] {});
    std::call_once(stopping_, [&] {
      stopped_ = true;
      lanes_.bell().ring(Bell::everything);
      if (thread_.joinable()) thread_.join();
    });
  }

 private:
  bool has_work() const {
    bool any = false;
    lanes_.for_background_lanes([&](auto&) { any = true; });
    return any;
  }

  /// Gives a caller's place back to the thread.
  void step_aside() {
    --stand_ins_;
    if (has_work()) lanes_.bell().ring(bell_bits::new_work);
  }

  /// The check may block, as Python's does for the GIL, so the thread works meanwhile.
  void check_interruption_aside() {
    if (os::interruption_check == nullptr) return;
    struct Return {
      Progress& progress;
      ~Return() { ++progress.stand_ins_; }
    };
    step_aside();
    const Return back{*this};
    check_interruption();
  }

  template <class Done, class Check = void (*)()>
  void work(std::uint32_t bit, const Done& done, Check check = check_interruption) {
    drive(
        lanes_.bell(), [&](const auto& visit) { lanes_.for_background_lanes(visit); }, done,
        bit | bell_bits::new_work, /*impatient=*/false, check);
  }

  void run() {
    const Bell& bell = lanes_.bell();
    const auto is_needed = [&] { return !stopped_ && stand_ins_ == 0 && has_work(); };
    for (std::uint64_t seen = 0; !stopped_;) {
      if (const std::uint64_t announced = announcements_; announced != seen) {
        // While calls keep coming, the thread wakes by a timer and leaves `new_work` unarmed, so
        // that announcing them needs no system call.
        seen = announced;
        const std::uint64_t waits = waits_;
        const std::uint32_t epoch = bell.arm(bell_bits::urgent_work);
        if (!urgent_.exchange(false)) bell.sleep(epoch, bell_bits::urgent_work, moment);
        if (waits_ == waits) work(0, [&] { return !is_needed(); });
      } else if (is_needed()) {
        work(0, [&] { return !is_needed(); });
      } else {
        const std::uint32_t epoch = bell.arm(bell_bits::new_work);
        if (announcements_ == seen && !is_needed() && !stopped_) {
          bell.sleep(epoch, bell_bits::new_work, idle_sleep);
        }
      }
    }
  }

  /// How long a new host transfer is left for its caller to wait for.
  static constexpr std::chrono::milliseconds moment{1};
  /// A caller's check for interruption wakes the thread, so a short wait makes none.
  static constexpr std::chrono::milliseconds between_checks{20};
  /// With no work there is no deadline to see, and the timer only guards against a lost wake-up.
  static constexpr std::chrono::seconds idle_sleep{1};

  Lanes& lanes_;
  std::atomic<std::uint64_t> announcements_{0};
  std::atomic<bool> urgent_{false};
  std::atomic<int> stand_ins_{0};
  std::atomic<std::uint64_t> waits_{0};
  std::atomic<bool> stopped_{false};
  std::once_flag starting_;
  std::once_flag stopping_;
  std::thread thread_;
};

}  // namespace transduct::detail::comm
