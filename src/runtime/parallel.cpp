#include "runtime/parallel.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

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

void run_tasks(std::int64_t count, void (*task)(const void*, std::int64_t), const void* argument) {
  std::atomic<std::int64_t> next{0};
  std::atomic<int> working{0};  // Threads that are taking tasks. It orders no other memory.
  Observation* const observation = Observation::current();
  const std::thread::id caller = std::this_thread::get_id();
  auto body = [&] {
    const Observation::Scope scope(observation);
    ++working;
    for (std::int64_t i = next++; i < count && !should_stop(); i = next++) task(argument, i);
    --working;
    // Python runs signal handlers on the caller's thread alone, so that one keeps asking while the
    // others finish a long task.
    if (std::this_thread::get_id() == caller) watch_until([&] { return working == 0; });
  };
  const Team team = current_team();
  const auto threads = static_cast<int>(std::min<std::int64_t>(team.size, count));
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
