#include "interruption.hpp"

#include <memory>

namespace transduct::python {
namespace {

void run_signal_handlers() {
  const detail::os::InterruptionScope for_the_handlers_calls(nullptr);
  const GilHeld held;
  if (PyErr_CheckSignals() != 0) throw Interrupted();
}

}  // namespace

Interruptible::Interruptible() : scope_(run_signal_handlers) {}

void raise_later(const Interrupted& interrupted) {
  const auto raise = [](void* pointer) {
    const nb::object exception = nb::steal(static_cast<PyObject*>(pointer));
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
    return -1;
  };
  const nb::handle exception = interrupted.value().inc_ref();
  if (Py_AddPendingCall(raise, exception.ptr()) != 0) exception.dec_ref();
}

}  // namespace transduct::python
