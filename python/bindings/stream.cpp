// Binds streams and events. `Stream.launch` queues a Python function, which another thread runs
// later under the GIL. So every wait here releases the GIL, and the interpreter's exit waits for
// the functions that are still queued.
#include "stream.hpp"

#include <nanobind/stl/string.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <set>
#include <thread>
#include <vector>

#include "interruption.hpp"
#include "module.hpp"
#include "runtime/backend.hpp"
#include "runtime/errors/fail.hpp"
#include "runtime/stream_state.hpp"

namespace transduct::python {
namespace {

using WithoutGil = nb::call_guard<Interruptible>;

// A thread that asks for the GIL once the interpreter is finalising never returns, so exit waits
// for the queued Python functions and refuses new ones.
std::atomic<long> unfinished_calls{0};
std::atomic<bool> exiting{false};

/// The host streams that have been given a Python function, which may fail. The GIL guards them.
std::set<const PythonStream*>& launched_on() {
  static auto& streams = *new std::set<const PythonStream*>;
  return streams;
}

/// Waits for a host stream for the last time, and reports a failure that nobody has seen.
void drain(const Stream& stream) {
  try {
    const Interruptible interruptible;
    stream.synchronize();
  } catch (const Interrupted&) {
    throw;
  } catch (nb::python_error& unseen) {
    unseen.discard_as_unraisable("work queued on a transduct.Stream");
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its source has reported it.
  }
}

/// Leaves a reference for the main thread to drop. A function's captures may own blocks, events or
/// tensors, whose destructors call CUDA, and CUDA forbids that in its callbacks. Needs the GIL.
void drop_on_main_thread(PyObject* reference) {
  static auto& spent = *new std::vector<PyObject*>;
  static bool scheduled = false;
  spent.push_back(reference);
  const auto drop_all = [](void*) {
    scheduled = false;
    for (PyObject* function : std::exchange(spent, {})) Py_DECREF(function);
    return 0;
  };
  if (!scheduled) scheduled = Py_AddPendingCall(drop_all, nullptr) == 0;
}

void launch(const PythonStream& self, const nb::callable& function) {
  if (exiting) detail::fail(ErrorCode::runtime, "launch: the interpreter is shutting down");
  if (!self.stream.device().is_cuda()) launched_on().insert(&self);
  // The queued call owns this reference, and drops it while it has the GIL.
  PyObject* const reference = function.inc_ref().ptr();
  ++unfinished_calls;
  try {
    const GilReleased released;
    self.stream.launch([reference, on_cuda = self.stream.device().is_cuda()] {
      struct Counted {
        ~Counted() { --unfinished_calls; }
      } const counted;
      const GilHeld held;
      const std::unique_ptr<PyObject, void (*)(PyObject*)> called(
          reference, on_cuda ? drop_on_main_thread : Py_DecRef);
      try {
        nb::handle(called.get())();
      } catch (const abi::__forced_unwind&) {
        // Ctrl-C has cut the wait at exit short, and Python is ending this thread. It no longer has
        // the GIL, which the destructors above need.
        while (true) pause();
      }
    });
  } catch (...) {
    --unfinished_calls;
    function.dec_ref();
    throw;
  }
}

/// Waits for all queued Python functions, and reports their unseen failures. If `is_final`, the
/// interpreter is about to end, so later functions are refused.
void finish_queued_calls(bool is_final) {
  while (unfinished_calls > 0) {
    if (PyErr_CheckSignals() != 0) {
      exiting = true;
      throw nb::python_error();
    }
    const GilReleased released;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  if (is_final) exiting = true;
  // An exception's traceback may keep its own stream alive, so no destructor would report it.
  std::vector<Stream> streams;
  for (const PythonStream* stream : launched_on()) streams.push_back(stream->stream);
  for (const Stream& stream : streams) drain(stream);
}

}  // namespace

bool queued_calls_are_abandoned() { return exiting && unfinished_calls > 0; }

PythonStream::~PythonStream() {
  launched_on().erase(this);
  if (!stream || stream.device().is_cuda()) return;
  const nb::error_scope pending_exception;
  detail::Queue& queue = detail::StreamState::of(stream)->queue();
  try {
    // A worker must not wait: the stream may be waiting for that worker.
    if (detail::host::on_worker_thread() || queued_calls_are_abandoned()) {
      queue.detach();
    } else if (!exiting) {
      drain(stream);
    }
  } catch (const Interrupted& interrupted) {
    queue.detach();
    raise_later(interrupted);
  }
  const GilReleased released;
  stream = {};
}

Device device_of(bool cuda, int index) {
  if (!cuda) return Device::cpu();
  if (index >= 0) return Device::cuda(index);
  detail::cuda::check_device(0);
  return Device::cuda(detail::cuda::current_device());
}

void bind_stream(nb::module_& module) {
  // An exception that nobody collects keeps its traceback, and so its stream, alive until exit.
  nb::set_leak_warnings(false);

  nb::class_<Event>(module, "Event")
      .def("done", &Event::done)
      .def("synchronize", &Event::synchronize, WithoutGil());

  nb::class_<PythonStream>(module, "Stream")
      .def_static("create",
                  [](bool cuda, int index) { return PythonStream(Stream(device_of(cuda, index))); })
      .def_static("wrap",
                  [](std::uintptr_t handle, int index, nb::object owner) {
                    return PythonStream(Stream::wrap_cuda(reinterpret_cast<void*>(handle),
                                                          device_of(true, index).index),
                                        std::move(owner));
                  })
      .def("device", [](const PythonStream& self) { return to_string(self.stream.device()); })
      .def("cuda_handle",
           [](const PythonStream& self) {
             return reinterpret_cast<std::uintptr_t>(self.stream.cuda_handle());
           })
      .def("id", [](const PythonStream& self) { return self.stream.id(); })
      .def("launch", launch)
      .def(
          "record", [](const PythonStream& self) { return self.stream.record(); }, WithoutGil())
      .def(
          "wait", [](const PythonStream& self, const Event& event) { self.stream.wait(event); },
          WithoutGil())
      .def(
          "synchronize", [](const PythonStream& self) { self.stream.synchronize(); }, WithoutGil());

  module.def("wait_for_queued_calls", [] { finish_queued_calls(/*is_final=*/false); });
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function([] { finish_queued_calls(/*is_final=*/true); }));
  pthread_atfork(nullptr, nullptr, [] {
    unfinished_calls = 0;
    // The parent's streams are not the child's to drain. Their set is abandoned, not cleared, since
    // another thread may have been changing it.
    std::construct_at(&launched_on());
  });
}

}  // namespace transduct::python
