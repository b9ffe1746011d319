#include "gil.hpp"

#include <unistd.h>

namespace transduct::python {
namespace {

/// Calls `take`, and never returns if that unwinds. It must stay apart from its `noexcept` callers,
/// in which the compiler may leave out the clean-up.
template <class Take>
[[gnu::noinline]] void take_or_sleep(const Take& take) {
  struct Sleeper {
    bool taken = false;
    ~Sleeper() {
      while (!taken) pause();
    }
  } sleeper;
  take();
  sleeper.taken = true;
}

}  // namespace

GilReleased::~GilReleased() {
  take_or_sleep([&] { PyEval_RestoreThread(state_); });
}

GilHeld::GilHeld() {
  take_or_sleep([&] { state_ = PyGILState_Ensure(); });
}

}  // namespace transduct::python
