#pragma once

#include <cstdint>

#include "transduct/threads.hpp"

namespace transduct::detail {

/// Threads to run on: whose, and how many.
struct Team {
  ParallelFor parallel_for;
  void* context;
  int size;
};

/// While it lives, this thread's `parallel_tasks` use `team`, whatever the process-wide setting.
class ScopedTeam {
 public:
  explicit ScopedTeam(const Team& team);
  ~ScopedTeam();
  ScopedTeam(const ScopedTeam&) = delete;
  ScopedTeam& operator=(const ScopedTeam&) = delete;

 private:
  Team team_;
  const Team* outer_;
};

/// The team that `parallel_tasks` would use on this thread.
Team current_team();

/// Which task a free thread takes.
enum class Schedule {
  in_order,  // The first that is left.
  // The first of its own share, which is a range of tasks, and after those the others'. Loops that
  // go over the same data in the same order then find it in the cache of the core that used it
  // last.
  in_shares,
};

void run_tasks(std::int64_t count, Schedule schedule, void (*task)(const void*, std::int64_t),
               const void* argument);

/// Runs `task(i)` for i in [0, count), on whichever thread is free.
/// Tasks neither throw nor start tasks of their own. If the call is cancelled (see
/// observation.hpp), the remaining tasks are left out, and this throws.
template <class Task>
void parallel_tasks(std::int64_t count, const Task& task, Schedule schedule = Schedule::in_order) {
  run_tasks(
      count, schedule,
      [](const void* self, std::int64_t i) { (*static_cast<const Task*>(self))(i); }, &task);
}

}  // namespace transduct::detail
