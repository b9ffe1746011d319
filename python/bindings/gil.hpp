// Guards that release and acquire the GIL. Use these in place of nanobind's guards.
//
// Python ends a daemon thread that asks for the GIL while the interpreter exits, by unwinding its
// stack, and that aborts the process at the first C++ destructor. With these guards, such a thread
// sleeps until the process ends instead.
#pragma once

#include "module.hpp"

namespace transduct::python {

/// While it lives, this thread does not hold the GIL.
class GilReleased {
 public:
  GilReleased() : state_(PyEval_SaveThread()) {}
  ~GilReleased();
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;

 private:
  PyThreadState* state_;
};

/// While it lives, this thread holds the GIL.
class GilHeld {
 public:
  GilHeld();
  ~GilHeld() { PyGILState_Release(state_); }
  GilHeld(const GilHeld&) = delete;
  GilHeld& operator=(const GilHeld&) = delete;

 private:
  PyGILState_STATE state_{};
};

}  // namespace transduct::python
