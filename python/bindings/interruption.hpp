// Makes Ctrl-C work while C++ waits, as for a stream or a message. Python runs signal handlers only
// when asked, so our waits call back periodically to ask. long_call.hpp serves calls that compute.
#pragma once

#include "gil.hpp"
#include "runtime/os/deadline.hpp"

namespace transduct::python {

/// While it lives, this thread does not hold the GIL, and its waits run Python's signal handlers.
/// If a handler raises, the wait ends by throwing `Interrupted`.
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
