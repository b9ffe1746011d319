#include "gil.hpp"

#include <unistd.h>

namespace transduct::python {
namespace {

/// Calls `take`, which acquires the GIL. If Python ends the thread there, unwinding reaches the
/// sleeper's destructor, which never returns. This must not be inlined into a `noexcept` caller,
/// where the compiler may leave that destructor out.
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
