#include "comm/engine.hpp"

#include <algorithm>
#include <cmath>

namespace transduct::detail::comm {
namespace {

/// Nothing wakes a rank when its last messages are taken, so `flush` polls at this interval.
constexpr int flush_poll_ms = 1;

const char* verb(const Message& message) { return message.sending ? "send" : "recv"; }

const char* reason_for(Farewell farewell) {
  return farewell == Farewell::aborted ? "the communicator was aborted"
                                       : "the communicator is closed";
}

auto each_of(std::span<Lane* const> lanes) {
  return [lanes](const auto& visit) {
    for (Lane* lane : lanes) visit(*lane);
  };
}

/// A message to oneself has nobody to take it but a receive of the same group.
void check_pairing(int rank, std::span<const Call> calls) {
  int sends = 0, receives = 0;
  for (const Call& call : calls) {
    const Message& message = call.transfer->message;
    if (message.peer != rank) continue;
    if (message.sending) {
      ++sends;
    } else {
      ++receives;
    }
  }
  require(sends == receives, "a send to oneself and its recv must be in one group, but rank ", rank,
          " has ", sends, " such sends and ", receives, " such receives");
}

/// Gives a gate to each transfer of device memory. If one can't be had, all are given back.
void take_gates(std::span<const Call> calls) {
  try {
    for (const Call& call : calls) {
      if (Copier* device = call.transfer->message.device) call.transfer->gate = device->take_gate();
    }
  } catch (...) {
    for (const Call& call : calls) {
      if (call.transfer->gate) call.transfer->message.device->put_back(call.transfer->gate);
    }
    throw;
  }
}

void arrive(const Call& call) {
  Copier& device = *call.transfer->message.device;
  device.arrive(call.stream ? call.stream : device.accelerator().default_stream(),
                call.transfer->gate);
}

/// The last work of a transfer on its stream, which leaves a failure for `synchronize`.
void throw_unreported(const Transfer& transfer) {
  if (transfer.done && transfer.failure && !transfer.failure->reported) {
    throw QueuedError(transfer.failure);
  }
}

}  // namespace

std::shared_ptr<Engine> Engine::create(Roster roster) {
  return {new Engine(std::move(roster)), [](const Engine* engine) {
            if (engine->generation_ == os::fork_generation()) delete engine;
          }};
}

void Engine::check_process() const {
  if (generation_ != os::fork_generation()) {
    fail(ErrorCode::runtime, "this communicator was made before a fork, and stays with the parent");
  }
}

void Engine::check() {
  check_process();
  failures_.report();
  if (ended_ != Farewell::none) fail(ErrorCode::runtime, reason_for(ended_));
}

void Engine::validate(const Message& message, const Stream& stream) const {
  const int size = roster().settings.size;
  require(message.peer >= 0 && message.peer < size, verb(message),
          message.sending ? ": dest is rank " : ": source is rank ", message.peer,
          ", but the ranks are 0 to ", size - 1);
  require(is_valid_size(message.count, message.element), verb(message), ": count ", message.count,
          " overflows; a message has less than 2^63 bytes");
  require(message.data != nullptr || message.count == 0, verb(message), ": buffer is null");
  if (!stream) return;
  const Device device = message.device ? message.device->accelerator().device() : Device::cpu();
  if (stream.device() != device) {
    fail(ErrorCode::invalid_argument, verb(message), ": stream is on ", to_string(stream.device()),
         ", but the buffer is on ", to_string(device));
  }
  if (message.device != nullptr) message.device->accelerator().check_stream(stream);
}

/// Finds the lane, with all the set-up that it may need. Nothing is queued yet.
void Engine::admit(Transfer& transfer) {
  const Message& message = transfer.message;
  try {
    Channel& channel = switchboard_.channel_to(message.peer);
    if (channel.health.is_broken()) fail(ErrorCode::runtime, channel.health.reason());
    if (message.device != nullptr) {
      Copier* bound = nullptr;
      if (!device_.compare_exchange_strong(bound, message.device) && bound != message.device) {
        fail(ErrorCode::invalid_argument, "the buffer is on ",
             to_string(message.device->accelerator().device()), ", but this rank already uses ",
             to_string(bound->accelerator().device()));
      }
      channel.attach(*message.device, roster().same_host(message.peer) &&
                                          roster().members[message.peer].uses_device != 0);
    }
    transfer.lane = message.sending ? &channel.outgoing : &channel.incoming;
  } catch (const Error& error) {
    fail(error.code(), verb(message), message.sending ? " to rank " : " from rank ", message.peer,
         ": ", error.what());
  }
}

/// Runs `wait`. If it throws, as on Ctrl-C, the caller may free its buffers with a message half
/// sent, so the channels of `lanes` are broken off and their transfers fail.
template <class Wait>
void Engine::wait_or_withdraw(std::span<Lane* const> lanes, const Wait& wait) {
  try {
    wait();
  } catch (...) {
    for (Lane* lane : lanes) {
      lane->health().break_off(Farewell::failed, "an earlier transfer was interrupted");
      lane->inspect();
    }
    throw;
  }
}

void Engine::transfer(Message message, const Stream& stream) {
  if (stream || message.device != nullptr || message.peer == roster().settings.rank) {
    const Call call{std::make_shared<Transfer>(std::move(message)), stream};
    return submit({&call, 1});
  }
  validate(message, stream);
  check();
  Transfer transfer(std::move(message));
  admit(transfer);
  transfer.reached.store(true, std::memory_order_relaxed);
  transfer.lane->push(transfer);
  const std::span<Lane* const> lanes(&transfer.lane, 1);
  wait_or_withdraw(lanes, [&] {
    drive(switchboard_.bell(), each_of(lanes), [&] { return transfer.done.load(); });
  });
  if (transfer.failure) transfer.failure->report();
}

void Engine::submit(std::span<const Call> calls) {
  for (const Call& call : calls) validate(call.transfer->message, call.stream);
  check_pairing(roster().settings.rank, calls);
  check();
  const auto lanes = std::make_shared<std::vector<Lane*>>();
  for (const Call& call : calls) {
    admit(*call.transfer);
    Lane* const lane = call.transfer->lane;
    if (std::find(lanes->begin(), lanes->end(), lane) == lanes->end()) lanes->push_back(lane);
  }
  take_gates(calls);
  wait_or_withdraw(*lanes, [&] {
    std::unique_lock held(order_mutex_);
    for (const Call& call : calls) enter(call, /*detached=*/false);
    // A stream reaches all of its transfers before it waits for any.
    for (const Call& call : calls) {
      if (call.transfer->gate) {
        arrive(call);
      } else if (call.stream && calls.size() > 1) {
        call.stream.launch([transfer = call.transfer] { transfer->reached = true; });
      }
    }
    for (const Call& call : calls) {
      if (call.stream) hold(call, lanes);
    }
    held.unlock();

    for (const Call& call : calls) {
      if (call.stream) continue;
      const auto done = [&] { return call.transfer->done.load(); };
      if (call.transfer->in_background) {
        progress_.stand_in(call.transfer->lane->bell_bit(), done);
      } else {
        drive(switchboard_.bell(), each_of(*lanes), done);
      }
    }
  });
  for (const Call& call : calls) {
    if (!call.stream && call.transfer->failure) call.transfer->failure->report();
  }
}

void Engine::enter(const Call& call, bool detached) {
  Transfer& transfer = *call.transfer;
  transfer.in_background = detached || transfer.gate;
  transfer.log = detached || call.stream ? &failures_ : nullptr;
  transfer.reached.store(!call.stream, std::memory_order_relaxed);
  if (transfer.in_background) progress_.start();
  transfer.self = call.transfer;
  transfer.entered = true;
  transfer.lane->push(transfer);
  if (transfer.gate) progress_.announce(/*urgent=*/true);
}

/// Makes the stream wait for the transfer. A host stream's worker moves the whole group meanwhile.
void Engine::hold(const Call& call, const std::shared_ptr<std::vector<Lane*>>& lanes) {
  if (call.transfer->gate) {
    call.transfer->message.device->hold(call.stream, call.transfer->gate);
    // This must not own the engine, whose end calls CUDA.
    call.stream.launch([transfer = call.transfer] { throw_unreported(*transfer); });
    return;
  }
  call.stream.launch([engine = shared_from_this(), transfer = call.transfer, lanes] {
    transfer->reached = true;
    drive(engine->switchboard_.bell(), each_of(*lanes), [&] { return transfer->done.load(); });
    throw_unreported(*transfer);
  });
}

void Engine::start(const Call& call) {
  Transfer& transfer = *call.transfer;
  validate(transfer.message, call.stream);
  check();
  admit(transfer);
  take_gates({&call, 1});
  wait_or_withdraw({&transfer.lane, 1}, [&] {
    enter(call, /*detached=*/true);
    if (transfer.gate) return arrive(call);
    transfer.lane->advance();  // A short send ends here.
    if (!transfer.done) progress_.announce(/*urgent=*/false);
  });
}

bool Engine::wait(Transfer& transfer, Seconds limit) {
  if (!transfer.done) {
    check_process();
    const Deadline deadline(limit);
    const bool limited = std::isfinite(limit.count());
    progress_.stand_in(transfer.lane->bell_bit(),
                       [&] { return transfer.done || (limited && deadline.passed()); });
    if (!transfer.done) return false;
  }
  if (transfer.failure) transfer.failure->report();
  return true;
}

void Engine::wait_on(const Stream& stream, Transfer& transfer) {
  if (transfer.done) {
    if (transfer.failure) transfer.failure->report();
    return;
  }
  require(transfer.gate && stream, "only a device stream can wait for a transfer, on that device");
  validate(transfer.message, stream);
  transfer.message.device->hold(stream, transfer.gate);
}

void Engine::abort() { shut(Farewell::aborted); }

void Engine::close(bool finish_queued) {
  if (generation_ != os::fork_generation()) return;
  const auto each_lane = [&](const auto& visit) {
    for (const auto& channel : switchboard_.channels()) {
      visit(channel->outgoing);
      visit(channel->incoming);
    }
  };
  const auto is_idle = [&] {
    bool idle = true;
    each_lane([&](Lane& lane) { idle = idle && !lane.has_queued_work(); });
    return idle;
  };
  try {
    if (finish_queued)
      drive(switchboard_.bell(), each_lane, is_idle, /*other_bits=*/0, /*impatient=*/true);
    flush();
  } catch (...) {
    abort();
    throw;
  }
  shut(Farewell::closed);
  if (finish_queued && ended_ == Farewell::closed) failures_.report();
}

/// Waits until closing can lose no message that was sent. Host memory that a peer maps outlives
/// this process, but staging on our device, and the rings to another host, do not.
void Engine::flush() {
  const Deadline deadline(roster().settings.timeout);
  for (const auto& channel : switchboard_.channels()) {
    const int peer = channel->ends.peer;
    const auto is_safe = [&] {
      return roster().same_host(peer) ? !channel->holds_unread_messages()
                                      : channel->delivered == channel->outgoing.published();
    };
    while (!channel->health.is_broken() && channel->health.departure() == Farewell::none &&
           !is_safe()) {
      if (deadline.passed()) {
        fail(ErrorCode::runtime, "close: timed out after ", deadline.seconds(),
             " s waiting for rank ", peer, " to take its messages");
      }
      poll(nullptr, 0, std::min(deadline.next_sleep(), flush_poll_ms));
    }
  }
}

void Engine::shut(Farewell farewell) {
  if (generation_ != os::fork_generation()) return;
  Farewell open = Farewell::none;
  ended_.compare_exchange_strong(open, farewell);
  switchboard_.shut(ended_, reason_for(ended_));
  progress_.stop();
}

}  // namespace transduct::detail::comm
