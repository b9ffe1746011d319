#include "runtime/observation.hpp"

#include <chrono>
#include <thread>
#include <utility>

#include "runtime/errors/fail.hpp"

namespace transduct::detail {
namespace {

using SteadyClock = std::chrono::steady_clock;

/// The least time between two of one thread's questions to the observer.
constexpr std::chrono::milliseconds between_questions{10};

thread_local Observation* observed = nullptr;
thread_local SteadyClock::time_point next_question;
thread_local bool asking = false;

}  // namespace

Observation::Scope::Scope(Observation* observation)
    : outer_(std::exchange(observed, observation)) {}

Observation::Scope::~Scope() { observed = outer_; }

Observation::Observation(const Observer& observer) : observer(observer) {
  next_question = {};
  stop_if_cancelled();
}

Observation* Observation::current() { return observed; }

bool should_stop() {
  Observation* const call = observed;
  if (call == nullptr || call->observer.cancelled == nullptr) return false;
  if (call->cancelled.load(std::memory_order_relaxed)) return true;
  const SteadyClock::time_point now = SteadyClock::now();
  if (now < next_question) return false;
  next_question = now + between_questions;

  const Observation::Scope unobserved(nullptr);  // For whatever the observer itself calls.
  const bool was_asking = std::exchange(asking, true);
  const bool cancelled = call->observer.cancelled(call->observer.context);
  asking = was_asking;
  if (cancelled) call->cancelled.store(true, std::memory_order_relaxed);
  return cancelled;
}

void stop_if_cancelled() {
  if (should_stop()) fail(ErrorCode::cancelled, "the call was cancelled");
}

void watch_until(const std::function<bool()>& is_done) {
  if (observed == nullptr || observed->observer.cancelled == nullptr) return;
  // A nap ends late by about its length, so it is taken only once that is a small share of the
  // wait.
  constexpr std::chrono::microseconds nap{100};
  const SteadyClock::time_point naps_from = SteadyClock::now() + 100 * nap;
  while (!is_done() && !should_stop()) {
    if (SteadyClock::now() < naps_from) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(nap);
    }
  }
}

bool is_inside_observer() { return asking; }

void Stage::tell(const char* name) {
  if (observed != nullptr && observed->observer.stage != nullptr) {
    observed->observer.stage(observed->observer.context, name);
  }
}

}  // namespace transduct::detail
