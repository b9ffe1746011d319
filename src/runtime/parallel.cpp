#include "runtime/parallel.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

#include "runtime/cache_line.hpp"
#include "runtime/errors/fail.hpp"
#include "runtime/observation.hpp"
#include "runtime/os/cpu_quota.hpp"
#include "runtime/os/fork.hpp"
#include "runtime/thread_pool.hpp"

namespace transduct {
namespace {

constexpr int max_threads = 1024;

std::atomic<int> thread_count{0};  // 0 until first used or set.
thread_local const detail::Team* scoped_team = nullptr;

/// The host's pool. It counts only in the process that lent it, so a child never takes the mutex
/// unless it lends again.
struct {
  std::atomic<std::int64_t> generation{-1};
  std::mutex mutex;
  ParallelFor parallel_for = nullptr;
  void* context = nullptr;
} lent;

int default_thread_count() {
  for (const bool ours : {true, false}) {
    const char* name = ours ? "TRANSDUCT_NUM_THREADS" : "OMP_NUM_THREADS";
    const char* text = std::getenv(name);
    if (text == nullptr || *text == '\0') continue;
    const long count = std::strtol(text, nullptr, 10);
    if (count >= 1) return static_cast<int>(std::min<long>(count, max_threads));
    detail::require(!ours, name, " is '", text, "', which is not a positive number");
  }
  cpu_set_t cores;
  const int usable = sched_getaffinity(0, sizeof cores, &cores) == 0
                         ? CPU_COUNT(&cores)
                         : static_cast<int>(std::thread::hardware_concurrency());
  return std::clamp(std::min(usable, detail::os::cpu_quota().value_or(usable)), 1, max_threads);
}

/// Some of a loop's tasks: those from `next` to `end` are left.
struct alignas(detail::cache_line) Share {
  std::int64_t next, end;

  std::int64_t take() { return std::atomic_ref(next).fetch_add(1); }
};

/// The share with which this thread begins, if it helps a caller. The caller's own is share 0.
int share_of_helper(int shares) {
  static std::atomic<unsigned> helpers{0};
  thread_local const unsigned number = helpers++;
  return shares == 1 ? 0 : 1 + static_cast<int>(number % (shares - 1));
}

}  // namespace

int num_threads() {
  int unset = 0;
  if (thread_count == 0) thread_count.compare_exchange_strong(unset, default_thread_count());
  return thread_count;
}

void set_num_threads(int count) {
  detail::require(count >= 1 && count <= max_threads, "set_num_threads: count is ", count,
                  ", but must be from 1 to ", max_threads);
  thread_count = count;
}

void set_parallel_for(ParallelFor parallel_for, void* context) {
  const std::lock_guard lock(lent.mutex);
  lent.parallel_for = parallel_for;
  lent.context = context;
  lent.generation = detail::os::fork_generation();
}

namespace detail {

ScopedTeam::ScopedTeam(const Team& team)
    : team_(team), outer_(std::exchange(scoped_team, &team_)) {}

ScopedTeam::~ScopedTeam() { scoped_team = outer_; }

Team current_team() {
  if (scoped_team != nullptr) return *scoped_team;
  if (lent.generation == os::fork_generation()) {
    const std::lock_guard lock(lent.mutex);
    if (lent.parallel_for != nullptr) return {lent.parallel_for, lent.context, num_threads()};
  }
  return {host::run_on_own_threads, nullptr, num_threads()};
}

void run_tasks(std::int64_t count, Schedule schedule, void (*task)(const void*, std::int64_t),
               const void* argument) {
  const Team team = current_team();
  const auto threads = static_cast<int>(std::min<std::int64_t>(team.size, count));
  constexpr int most_shares = 64;
  const int share_count = schedule == Schedule::in_shares ? std::clamp(threads, 1, most_shares) : 1;
  Share shares[most_shares];
  for (int s = 0; s < share_count; ++s) {
    shares[s] = {count * s / share_count, count * (s + 1) / share_count};
  }
  std::atomic<int> working{0};  // Threads that are taking tasks. It orders no other memory.
  Observation* const observation = Observation::current();
  const std::thread::id caller = std::this_thread::get_id();
  auto body = [&] {
    const Observation::Scope scope(observation);
    const bool is_caller = std::this_thread::get_id() == caller;
    const int own = is_caller ? 0 : share_of_helper(share_count);
    ++working;
    for (int s = own; s < own + share_count; ++s) {
      Share& share = shares[s % share_count];
      for (auto i = share.take(); i < share.end && !should_stop(); i = share.take())
        task(argument, i);
    }
    --working;
    // Python runs signal handlers on the caller's thread alone, so that one keeps asking while the
    // others finish a long task.
    if (is_caller) watch_until([&] { return working == 0; });
  };
  if (threads <= 1 || is_inside_observer()) {
    body();
  } else {
    team.parallel_for(
        team.context, threads, [](void* self) { (*static_cast<decltype(body)*>(self))(); }, &body);
  }
  stop_if_cancelled();
}

}  // namespace detail
}  // namespace transduct
