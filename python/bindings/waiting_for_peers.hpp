#pragma once

#include <utility>

#include "gil.hpp"
#include "runtime/os/deadline.hpp"

namespace transduct::python {

/// Lets other threads run, and lets Ctrl-C end this one's waits for a peer.
class WaitingForPeers {
 public:
  WaitingForPeers() : outer_(std::exchange(detail::os::interruption_check, run_signal_handlers)) {}
  ~WaitingForPeers() { detail::os::interruption_check = outer_; }

 private:
  static void run_signal_handlers() {
    const GilHeld held;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }

  void (*outer_)();
  GilReleased released_;
};

}  // namespace transduct::python
