// The public C++ class. It turns its arguments into Messages, and leaves all the work to an Engine.
#include "transduct/communicator.hpp"

#include <cstdio>
#include <exception>
#include <thread>

#include "comm/engine.hpp"
#include "runtime/backend.hpp"

namespace transduct {

using namespace detail::comm;

namespace {

Settings settings_of(const CommunicatorOptions& options, int rank = 0, int size = 0) {
  return {rank, size, options.name, options.token, options.timeout, options.device.is_cuda()};
}

DeviceContext* device_context_of(Device device) {
  detail::check_device(device);
  return device.is_cuda() ? &DeviceContext::of(device) : nullptr;
}

Message message_of(bool sending, const void* buffer, std::size_t count, DType dtype, int peer,
                   int tag, DeviceContext* device) {
  size_of(dtype);  // Throws for a value that is no DType.
  auto* data = static_cast<std::byte*>(const_cast<void*>(buffer));
  return {sending, data, count, static_cast<Element>(dtype), peer, tag, device, nullptr};
}

/// Closes an engine for a destructor, which can't throw. A failure that nobody has seen is printed.
void close_and_log(const std::shared_ptr<Engine>& engine, bool finish_queued) {
  try {
    engine->close(finish_queued);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "transduct: destroying a communicator: %s\n", error.what());
  }
}

}  // namespace

Communicator::Communicator(int rank, int size, const std::string& rendezvous,
                           const CommunicatorOptions& options)
    : device_(device_context_of(options.device)),
      engine_(Engine::create(meet(settings_of(options, rank, size), rendezvous))) {}

Communicator::Communicator(std::shared_ptr<Engine> engine, DeviceContext* device)
    : device_(device), engine_(std::move(engine)) {}

Communicator Communicator::from_environment(const CommunicatorOptions& options) {
  DeviceContext* const device = device_context_of(options.device);
  Settings settings = settings_of(options);
  const std::string rendezvous = read_environment(settings);
  return {Engine::create(meet(settings, rendezvous)), device};
}

Communicator::~Communicator() {
  if (!engine_) return;
  // During unwinding the peers may never make the calls that queued transfers wait for.
  const bool finish_queued = std::uncaught_exceptions() == 0;
  if (finish_queued && engine_->may_wait_for_caller()) {
    try {
      std::thread(close_and_log, engine_, finish_queued).detach();
    } catch (const std::exception&) {
      close_and_log(engine_, /*finish_queued=*/false);
    }
  } else {
    close_and_log(engine_, finish_queued);
  }
}

Engine& Communicator::engine() const {
  detail::require(engine_ != nullptr, "this communicator has been moved from");
  return *engine_;
}

const std::string& Communicator::name() const { return engine().settings().name; }
int Communicator::rank() const { return engine().settings().rank; }
int Communicator::size() const { return engine().settings().size; }
Seconds Communicator::timeout() const { return engine().settings().timeout; }

Device Communicator::device() const {
  return device_ != nullptr ? device_->accelerator().device() : Device::cpu();
}

void Communicator::send(const void* buffer, std::size_t count, DType dtype, int dest,
                        const Stream& stream, int tag) const {
  engine().transfer(message_of(true, buffer, count, dtype, dest, tag, device_), stream);
}

void Communicator::recv(void* buffer, std::size_t count, DType dtype, int source,
                        const Stream& stream, int tag) const {
  engine().transfer(message_of(false, buffer, count, dtype, source, tag, device_), stream);
}

void Communicator::check() const { engine().check(); }
void Communicator::abort() const { engine().abort(); }
void Communicator::close() const { engine().close(/*finish_queued=*/true); }

struct Communicator::Group::State {
  std::shared_ptr<Engine> engine;
  DeviceContext* device;
  std::vector<Call> calls;
  /// Transfers that ended within an earlier `submit`. Reusing them spares their allocation.
  std::vector<std::shared_ptr<Transfer>> spare;

  void add(Message message, const Stream& stream) {
    engine->validate(message, stream);
    if (spare.empty()) {
      calls.push_back({std::make_shared<Transfer>(std::move(message)), stream});
      return;
    }
    Transfer* const transfer = spare.back().get();
    std::destroy_at(transfer);
    std::construct_at(transfer, std::move(message));
    calls.push_back({std::move(spare.back()), stream});
    spare.pop_back();
  }

  void submit() {
    try {
      engine->submit(calls);
    } catch (...) {
      calls.clear();
      throw;
    }
    for (Call& call : calls) {
      if (!call.transfer->entered) spare.push_back(std::move(call.transfer));
    }
    calls.clear();
  }
};

Communicator::Group::Group(const Communicator& communicator)
    : state_(new State{communicator.engine().shared_from_this(), communicator.device_, {}, {}}) {}

Communicator::Group::~Group() = default;

void Communicator::Group::send(const void* buffer, std::size_t count, DType dtype, int dest,
                               const Stream& stream, int tag) {
  state_->add(message_of(true, buffer, count, dtype, dest, tag, state_->device), stream);
}

void Communicator::Group::recv(void* buffer, std::size_t count, DType dtype, int source,
                               const Stream& stream, int tag) {
  state_->add(message_of(false, buffer, count, dtype, source, tag, state_->device), stream);
}

void Communicator::Group::submit() { state_->submit(); }

}  // namespace transduct
