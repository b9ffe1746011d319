#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <list>

#include "comm/engine.hpp"
#include "gil.hpp"
#include "message.hpp"
#include "stream.hpp"

namespace transduct::python {
namespace {

namespace comm = detail::comm;

/// How long `close` waits for other threads to leave their calls.
constexpr int close_patience_ms = 200;
/// Up to this many arrays in use, every call looks for all the finished ones.
constexpr std::size_t short_list = 64;

void check_signals() {
  const GilHeld held;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// Lets other threads run, and lets Ctrl-C end the waits of this one.
class Blocking {
 public:
  Blocking() : outer_(std::exchange(detail::os::interruption_check, check_signals)) {}
  ~Blocking() { detail::os::interruption_check = outer_; }

 private:
  void (*outer_)();
  GilReleased released_;
};

/// A checked send or receive, with the objects that it needs alive.
struct Operation {
  std::shared_ptr<comm::Transfer> transfer;
  MessageArray array;
  nb::object stream;

  comm::Call call() const { return {transfer, stream_of(nb::cast<const PythonStream*>(stream))}; }
  bool is_pending() const { return transfer->entered && !transfer->done; }
};

/// `_core.Engine`. Its own members are guarded by the GIL.
class PythonEngine {
 public:
  PythonEngine(comm::Roster roster, std::optional<Device> device)
      : engine_(comm::Engine::create(std::move(roster))), device_(device) {}
  PythonEngine(const PythonEngine&) = delete;

  ~PythonEngine() {
    const nb::error_scope pending_exception;
    try {
      close(/*finish_queued=*/device_.has_value());
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
      PyErr_WriteUnraisable(nullptr);
    }
  }

  const comm::Roster& roster() const { return engine_->roster(); }
  std::string device() const { return to_string(device_.value_or(Device::cpu())); }

  Operation prepare(bool sending, const MessageArray& array, nb::handle dtype, int peer, int tag,
                    nb::handle stream) const {
    if (device_ && device_of(array) != *device_) {
      detail::fail(ErrorCode::invalid_argument, sending ? "send" : "recv", ": array is on ",
                   to_string(device_of(array)), ", but the communicator is on ", device());
    }
    Operation operation{
        std::make_shared<comm::Transfer>(message_of(sending, array, dtype, peer, tag)), array,
        nb::borrow(stream)};
    engine_->validate(operation.transfer->message, operation.call().stream);
    return operation;
  }

  void submit(const std::vector<Operation>& operations) {
    std::vector<comm::Call> calls;
    calls.reserve(operations.size());
    for (const Operation& operation : operations) calls.push_back(operation.call());
    run(operations, [&] { engine_->submit(calls); });
  }

  /// None if it has succeeded already.
  std::optional<Operation> start(bool sending, const MessageArray& array, int peer, int tag,
                                 nb::handle stream) {
    Operation operation = prepare(sending, array, nb::none(), peer, tag, stream);
    const comm::Call call = operation.call();
    run({&operation, 1}, [&] { engine_->start(call); });
    if (call.transfer->done && !call.transfer->failure) return {};
    return operation;
  }

  bool wait(const Operation& operation, double seconds) {
    bool done = false;
    run({}, [&] { done = engine_->wait(*operation.transfer, comm::Seconds(seconds)); });
    return done;
  }

  void wait_on(const Operation& operation, const PythonStream& stream) {
    run({}, [&] { engine_->wait_on(stream.stream, *operation.transfer); });
  }

  void check() {
    sweep_at_ = 0;
    run({}, [&] { engine_->check(); });
  }

  void abort() {
    sweep_at_ = 0;
    run({}, [&] { engine_->abort(); });
  }

  void close(bool finish_queued) {
    run({}, [&] { engine_->close(finish_queued); });
    // A thread that is still on its way out of a call would not survive the interpreter's end.
    for (int patience = close_patience_ms; patience > 0 && calls_ > 0; --patience) {
      const GilReleased released;
      poll(nullptr, 0, 1);
    }
  }

 private:
  struct Kept {
    std::shared_ptr<comm::Transfer> transfer;
    MessageArray array;
  };

  /// Runs `work` without the GIL, and then keeps the arrays that are still in use.
  template <class Work>
  void run(std::span<const Operation> operations, const Work& work) {
    ++calls_;
    try {
      const Blocking blocking;
      work();
    } catch (const std::exception&) {
      leave(operations);
      throw;
    }
    leave(operations);
  }

  void leave(std::span<const Operation> operations) {
    --calls_;
    for (const Operation& operation : operations) {
      if (operation.is_pending()) kept_.push_back({operation.transfer, operation.array});
    }
    // A long list is searched only when it has doubled. Finished arrays are destroyed on return,
    // when the list is consistent, because their destructors may run Python code that calls us.
    std::list<Kept> finished;
    const bool sweep = kept_.size() <= short_list || kept_.size() >= sweep_at_;
    for (auto kept = kept_.begin(); kept != kept_.end();) {
      const auto next = std::next(kept);
      if (kept->transfer->done) {
        finished.splice(finished.end(), kept_, kept);
      } else if (!sweep) {
        break;
      }
      kept = next;
    }
    if (sweep) sweep_at_ = 2 * kept_.size();
  }

  std::shared_ptr<comm::Engine> engine_;
  std::optional<Device> device_;  // None under torch.distributed, where each tensor has its own.
  std::list<Kept> kept_;
  std::size_t sweep_at_ = 0;
  int calls_ = 0;
};

PythonEngine* meet(int rank, int size, const std::optional<std::string>& rendezvous,
                   const std::string& name, const std::string& token, double timeout, bool cuda,
                   int index) {
  const Device device = device_of(cuda, index);
  comm::Settings settings{rank, size, name, token, comm::Seconds(timeout), cuda};
  const std::string place = rendezvous ? *rendezvous : comm::read_environment(settings);
  const Blocking blocking;
  if (cuda) comm::Copier::of(device);
  return new PythonEngine(comm::meet(settings, place), device);
}

PythonEngine* meet_through(int rank, int size, double timeout, bool has_cuda,
                           const nb::callable& all_gather) {
  const auto gather = [&](const std::string& own) {
    std::vector<std::string> records;
    for (const nb::handle record : all_gather(nb::bytes(own.data(), own.size()))) {
      const auto bytes = nb::cast<nb::bytes>(record);
      records.emplace_back(bytes.c_str(), bytes.size());
    }
    return records;
  };
  return new PythonEngine(
      comm::meet({rank, size, "", "", comm::Seconds(timeout), has_cuda}, gather), std::nullopt);
}

}  // namespace

void bind_communicator(nb::module_& module) {
  using namespace nb::literals;

  nb::class_<Operation>(module, "Operation")
      .def("done", [](const Operation& self) { return self.transfer->done.load(); })
      .def("failure", [](const Operation& self) -> std::optional<std::string> {
        if (!self.transfer->done || !self.transfer->failure) return {};
        return self.transfer->failure->message;
      });

  nb::class_<PythonEngine>(module, "Engine")
      .def_static("meet", meet, "rank"_a, "size"_a, "rendezvous"_a.none(), "name"_a, "token"_a,
                  "timeout"_a, "cuda"_a, "index"_a)
      .def_static("meet_through", meet_through)
      .def("name", [](const PythonEngine& self) { return self.roster().settings.name; })
      .def("rank", [](const PythonEngine& self) { return self.roster().settings.rank; })
      .def("size", [](const PythonEngine& self) { return self.roster().settings.size; })
      .def("timeout",
           [](const PythonEngine& self) { return self.roster().settings.timeout.count(); })
      .def("device", &PythonEngine::device)
      .def("other_hosts",
           [](const PythonEngine& self) {
             std::vector<int> ranks;
             for (int rank = 0; rank < self.roster().settings.size; ++rank) {
               if (!self.roster().same_host(rank)) ranks.push_back(rank);
             }
             return ranks;
           })
      .def("prepare", &PythonEngine::prepare, "sending"_a, "array"_a.noconvert(), "dtype"_a.none(),
           "peer"_a, "tag"_a, "stream"_a.none())
      .def("submit", &PythonEngine::submit)
      .def("start", &PythonEngine::start, "sending"_a, "array"_a.noconvert(), "peer"_a, "tag"_a,
           "stream"_a.none())
      .def("wait", &PythonEngine::wait)
      .def("wait_on", &PythonEngine::wait_on)
      .def("check", &PythonEngine::check)
      .def("abort", &PythonEngine::abort)
      .def("close", &PythonEngine::close);
}

}  // namespace transduct::python
