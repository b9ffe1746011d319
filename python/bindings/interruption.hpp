// Ctrl-C in calls that wait.
#pragma once

#include "gil.hpp"
#include "runtime/os/deadline.hpp"

namespace transduct::python {

/// While it lives, this thread does not hold the GIL, and its waits run Python's signal handlers.
/// What a handler raises ends the wait, as an `Interrupted`.
class Interruptible {
 public:
  Interruptible();

 private:
  detail::os::InterruptionScope scope_;
  GilReleased released_;
};

/// What a signal handler raised, as opposed to a failure of the work that was waited for.
struct Interrupted : nb::python_error {};

/// For a destructor, which can't raise: Python raises `interrupted` at its next bytecode.
void raise_later(const Interrupted& interrupted);

}  // namespace transduct::python
