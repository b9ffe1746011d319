// How a running call serves its `Observer`: cancellation, and named stages.
#pragma once

#include <atomic>
#include <functional>

#include "transduct/observer.hpp"

namespace transduct::detail {

/// While it lives, the functions below serve `observer` on this thread, and in the parallel tasks
/// that this thread starts. It throws if the observer cancels from the start.
class Observation {
 public:
  explicit Observation(const Observer& observer);
  Observation(const Observation&) = delete;
  Observation& operator=(const Observation&) = delete;

  /// While it lives, this thread works for `observation`, which may be null.
  class Scope {
   public:
    explicit Scope(Observation* observation);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Observation* outer_;
  };

  /// The one that this thread works for, or null.
  static Observation* current();

  const Observer observer;
  std::atomic<bool> cancelled{false};  // Once set it stays so. It orders no other memory.

 private:
  Scope scope_{this};
};

/// Whether this thread's call has been cancelled. It is cheap, and never throws: a long task asks
/// now and then, and returns early. `parallel_tasks` throws once all its tasks have returned.
bool should_stop();

/// Throws if this thread's call has been cancelled.
void stop_if_cancelled();

/// If this thread's call can be cancelled, returns once `is_done()` or `should_stop()`. If it
/// can't, returns at once. It goes before a wait that nothing can interrupt.
void watch_until(const std::function<bool()>& is_done);

/// Whether this thread is in an observer's `cancelled`. A Python signal handler runs there, and may
/// call us while the thread pool is still busy with the call that it interrupted.
bool is_inside_observer();

/// While it lives, the observer is told that the call is in the stage `name`. Stages don't nest.
class Stage {
 public:
  explicit Stage(const char* name) { tell(name); }
  ~Stage() { tell(nullptr); }
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

 private:
  static void tell(const char* name);
};

/// Runs `work()` as a stage.
template <class Work>
void in_stage(const char* name, const Work& work) {
  const Stage stage(name);
  work();
}

}  // namespace transduct::detail
