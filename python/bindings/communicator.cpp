#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <thread>

#include "comm/engine.hpp"
#include "operations.hpp"
#include "stream.hpp"

namespace transduct::python {
namespace {

namespace comm = detail::comm;

comm::Call call_of(const Operation& operation) {
  return {operation.transfer, stream_of(nb::cast<const PythonStream*>(operation.stream))};
}

void report_unraisable(const std::string& problem) {
  PyErr_SetString(PyExc_RuntimeError, problem.c_str());
  PyErr_WriteUnraisable(nullptr);
}

/// Closes an engine that Python has dropped. The caller holds the GIL. `operations` keeps the
/// arrays alive until the engine has closed.
void close_dropped(std::shared_ptr<comm::Engine> engine, Operations operations,
                   bool finish_queued) {
  const nb::error_scope pending_exception;
  try {
    operations.run({}, [&] {
      // The engine is destroyed here, without the GIL, because that may wait for a device.
      const auto last = std::move(engine);
      last->close(finish_queued);
    });
  } catch (const std::exception& error) {
    report_unraisable(error.what());
  }
}

/// Closes a dropped engine on a new thread. This is for an engine that is dropped on a stream's
/// worker, which must go on to the queued transfers.
void close_dropped_later(std::shared_ptr<comm::Engine> engine, Operations operations) {
  // The arrays are leaked if Python ends first.
  auto* const arrays = new Operations(std::move(operations));
  std::thread([engine = std::move(engine), arrays]() mutable {
    std::string problem;
    try {
      std::exchange(engine, nullptr)->close(/*finish_queued=*/true);
    } catch (const std::exception& error) {
      problem = error.what();
    }
    if (Py_IsInitialized() == 0) return;
    const GilHeld held;
    delete arrays;
    if (!problem.empty()) report_unraisable(problem);
  }).detach();
}

/// The class `_core.Engine`. It serves `transduct.Communicator`, and the CUDA messages of the
/// torch.distributed backend.
class PythonEngine {
 public:
  PythonEngine(comm::Roster roster, std::optional<Device> device)
      : engine_(comm::Engine::create(std::move(roster))), device_(device) {}
  PythonEngine(const PythonEngine&) = delete;

  ~PythonEngine() {
    const bool finish_queued = device_.has_value();
    if (finish_queued && engine_->may_wait_for_caller()) {
      close_dropped_later(std::move(engine_), std::move(operations_));
    } else {
      close_dropped(std::move(engine_), std::move(operations_), finish_queued);
    }
  }

  const comm::Settings& settings() const { return engine_->settings(); }
  std::string device() const { return to_string(device_.value_or(Device::cpu())); }

  /// Checks a send or a receive, and returns it for `submit`.
  Operation prepare(bool sending, const MessageArray& array, nb::handle dtype, int peer, int tag,
                    nb::handle stream) const {
    if (device_ && device_of(array) != *device_) {
      detail::fail(ErrorCode::invalid_argument, sending ? "send" : "recv", ": array is on ",
                   to_string(device_of(array)), ", but the communicator is on ", device());
    }
    Operation operation{
        std::make_shared<comm::Transfer>(message_of(sending, array, dtype, peer, tag)), array,
        nb::borrow(stream)};
    engine_->validate(operation.transfer->message, call_of(operation).stream);
    return operation;
  }

  void submit(const std::vector<Operation>& operations) {
    std::vector<comm::Call> calls;
    calls.reserve(operations.size());
    for (const Operation& operation : operations) calls.push_back(call_of(operation));
    operations_.run(operations, [&] { engine_->submit(calls); });
  }

  /// Starts a transfer in the background. Returns None if the transfer has succeeded already.
  std::optional<Operation> start(bool sending, const MessageArray& array, nb::handle dtype,
                                 int peer, int tag, nb::handle stream) {
    Operation operation = prepare(sending, array, dtype, peer, tag, stream);
    const comm::Call call = call_of(operation);
    operations_.run({&operation, 1}, [&] { engine_->start(call); });
    if (call.transfer->done && !call.transfer->failure) return {};
    return operation;
  }

  bool wait(const Operation& operation, double seconds) {
    bool done = false;
    operations_.run({}, [&] { done = engine_->wait(*operation.transfer, comm::Seconds(seconds)); });
    return done;
  }

  void wait_on(const Operation& operation, const PythonStream& stream) {
    operations_.run({}, [&] { engine_->wait_on(stream.stream, operation.transfer); });
  }

  void check() {
    operations_.sweep_next();
    operations_.run({}, [&] { engine_->check(); });
  }

  void abort() {
    operations_.sweep_next();
    operations_.run({}, [&] { engine_->abort(); });
  }

  void close(bool finish_queued) {
    operations_.run({}, [&] { engine_->close(finish_queued); });
    operations_.let_other_threads_leave();
  }

  void close_after_awaited() {
    operations_.run({}, [&] { engine_->finish_awaited(); });
    close(/*finish_queued=*/false);
  }

 private:
  std::shared_ptr<comm::Engine> engine_;
  // This is empty under torch.distributed, where each tensor brings its own device.
  std::optional<Device> device_;
  Operations operations_;
};

PythonEngine* meet(int rank, int size, const std::optional<std::string>& rendezvous,
                   const std::string& name, const std::string& token, double timeout, bool cuda,
                   int index) {
  const Device device = device_of(cuda, index);
  comm::Settings settings{rank, size, name, token, comm::Seconds(timeout), cuda};
  const std::string place = rendezvous ? *rendezvous : comm::read_environment(settings);
  const Interruptible interruptible;
  if (cuda) comm::DeviceContext::of(device);
  return new PythonEngine(comm::meet(settings, place), device);
}

PythonEngine* meet_through(int rank, int size, double timeout, const nb::callable& all_gather) {
  const comm::Settings settings{rank, size, "", "", comm::Seconds(timeout), /*uses_device=*/true};
  return new PythonEngine(meet_by_gathering(settings, all_gather), std::nullopt);
}

}  // namespace

comm::Roster meet_by_gathering(const comm::Settings& settings, const nb::callable& all_gather,
                               const std::string& own_name) {
  const auto gather = [&](const std::string& own) {
    std::vector<std::string> records;
    for (const nb::handle record : all_gather(nb::bytes(own.data(), own.size()))) {
      const auto bytes = nb::cast<nb::bytes>(record);
      records.emplace_back(bytes.c_str(), bytes.size());
    }
    return records;
  };
  return comm::meet(settings, gather, own_name);
}

void bind_communicator(nb::module_& module) {
  using namespace nb::literals;

  nb::class_<Operation>(module, "Operation")
      .def("done", [](const Operation& self) { return self.transfer->done.load(); })
      .def("describe", [](const Operation& self) { return self.transfer->message.describe(); })
      .def("peer",
           [](const Operation& self) {
             const comm::Transfer& transfer = *self.transfer;
             const bool is_matched = transfer.done && transfer.message.peer == comm::any_source;
             return is_matched ? transfer.sender : transfer.message.peer;
           })
      .def("failure", [](const Operation& self) -> std::optional<std::string> {
        if (!self.transfer->done || !self.transfer->failure) return {};
        return self.transfer->failure->message;
      });

  nb::class_<PythonEngine>(module, "Engine")
      .def_static("meet", meet, "rank"_a, "size"_a, "rendezvous"_a.none(), "name"_a, "token"_a,
                  "timeout"_a, "cuda"_a, "index"_a)
      .def_static("meet_through", meet_through)
      .def("name", [](const PythonEngine& self) { return self.settings().name; })
      .def("rank", [](const PythonEngine& self) { return self.settings().rank; })
      .def("size", [](const PythonEngine& self) { return self.settings().size; })
      .def("timeout", [](const PythonEngine& self) { return self.settings().timeout.count(); })
      .def("device", &PythonEngine::device)
      .def("prepare", &PythonEngine::prepare, "sending"_a, "array"_a.noconvert(), "dtype"_a.none(),
           "peer"_a, "tag"_a, "stream"_a.none())
      .def("submit", &PythonEngine::submit)
      .def("start", &PythonEngine::start, "sending"_a, "array"_a.noconvert(), "dtype"_a.none(),
           "peer"_a, "tag"_a, "stream"_a.none())
      .def("wait", &PythonEngine::wait)
      .def("wait_on", &PythonEngine::wait_on)
      .def("check", &PythonEngine::check)
      .def("abort", &PythonEngine::abort)
      .def("close", &PythonEngine::close)
      .def("close_after_awaited", &PythonEngine::close_after_awaited);

  bind_matcher(module);
}

}  // namespace transduct::python
