// The kernels poll an `Observer` to learn whether they are cancelled, and tell it when each stage
// begins and ends. `PythonObserver` answers by taking the GIL briefly. A Python exception can't
// pass through the kernels, so it is stored, cancels the work, and is thrown again at the end.
#include "long_call.hpp"

#include <pthread.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <thread>

#include "gil.hpp"
#include "transduct/error.hpp"

namespace transduct::python {
namespace {

using SteadyClock = std::chrono::steady_clock;

std::atomic<int> long_calls{0};  // The calls in progress, on all threads.

/// Runs last as Python exits, before the libraries that daemon threads are working in are torn
/// down.
void wait_for_long_calls() {
  // The calls see the exit and end within milliseconds, unless one is asleep (see gil.hpp).
  const auto deadline = SteadyClock::now() + std::chrono::seconds(1);
  while (long_calls > 0 && SteadyClock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

class CountedCall {
 public:
  CountedCall() { ++long_calls; }
  ~CountedCall() { --long_calls; }
  CountedCall(const CountedCall&) = delete;
  CountedCall& operator=(const CountedCall&) = delete;
};

/// The state behind one call's `Observer`. Worker threads read only its const members.
class PythonObserver {
 public:
  explicit PythonObserver(nb::handle stage_range) : stage_range_(stage_range) {}

  Observer observer() {
    Observer observer{.context = this};
    observer.cancelled = [](void* self) { return static_cast<PythonObserver*>(self)->cancelled(); };
    if (stage_range_.is_none()) return observer;
    observer.stage = [](void* self, const char* name) {
      static_cast<PythonObserver*>(self)->enter_or_exit(name);
    };
    return observer;
  }

  void rethrow() const {
    if (raised_) std::rethrow_exception(raised_);
  }

 private:
  /// Taking the GIL from a busy thread costs 5 ms, so it is not taken more often than this.
  static constexpr std::chrono::milliseconds between_checks{100};

  bool is_exiting() const { return began_before_exit_ && Py_IsInitialized() == 0; }

  bool cancelled() {
    if (is_exiting()) return true;
    if (std::this_thread::get_id() != caller_) return false;
    if (!raised_ && SteadyClock::now() >= next_check_) {
      in_python([] {
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
      });
      next_check_ = SteadyClock::now() + between_checks;
    }
    return raised_ != nullptr;
  }

  void enter_or_exit(const char* name) {
    if (is_exiting()) return;
    in_python([&] {
      if (name != nullptr) {
        nb::object range = stage_range_(name);
        range.attr("__enter__")();
        open_range_ = std::move(range);
      } else if (const nb::object range = std::move(open_range_)) {
        range.attr("__exit__")(nb::none(), nb::none(), nb::none());
      }
    });
  }

  /// Runs Python code in the default floating-point mode, and stores the first exception.
  template <class Code>
  void in_python(const Code& code) {
    std::fenv_t kernels_mode;
    std::fegetenv(&kernels_mode);
    std::fesetenv(FE_DFL_ENV);
    const GilHeld held;
    try {
      code();
    } catch (const std::exception&) {
      if (!raised_) raised_ = std::current_exception();
    }
    std::fesetenv(&kernels_mode);
  }

  const std::thread::id caller_ = std::this_thread::get_id();
  const bool began_before_exit_ = Py_IsInitialized() != 0;
  nb::handle stage_range_;
  nb::object open_range_;
  SteadyClock::time_point next_check_ = SteadyClock::now() + between_checks;
  std::exception_ptr raised_;
};

}  // namespace

void run_long_call(nb::handle stage_range, const std::function<void(const Observer&)>& work) {
  [[maybe_unused]] static const bool registered =
      Py_AtExit(wait_for_long_calls) == 0 &&
      pthread_atfork(nullptr, nullptr, [] { long_calls = 0; }) == 0;
  PythonObserver watcher(stage_range);
  try {
    const GilReleased released;
    const CountedCall counted;
    work(watcher.observer());
  } catch (const Error&) {
    watcher.rethrow();
    throw;
  }
  watcher.rethrow();
}

}  // namespace transduct::python
