// How an Engine is created, closed and aborted.
#include <algorithm>

#include "comm/engine.hpp"

namespace transduct::detail::comm {
namespace {

/// A closing rank polls this often, because nothing wakes it when its messages are taken or when
/// other threads' calls return.
constexpr int closing_poll_ms = 1;

const char* reason_for(CloseReason why) {
  return why == CloseReason::aborted ? "the communicator was aborted"
                                     : "the communicator is closed";
}

}  // namespace

Engine::Engine(Roster roster)
    : settings_(roster.settings),
      owner_(new Connections(std::move(roster)), [this](const Connections* connections) {
        delete connections;
        is_freed_ = true;
      }) {}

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
  if (ended_ != CloseReason::none) fail(ErrorCode::runtime, reason_for(ended_));
}

void Engine::finish_awaited() {
  const Use in_use = use();
  if (!in_use || generation_ != os::fork_generation()) return;
  std::unique_lock held(order_mutex_);
  const auto awaited = std::exchange(held_for_, {});
  held.unlock();
  for (const auto& transfer : awaited) {
    progress_.take_over_until(transfer->queue->doorbell_bit(),
                              [&] { return transfer->done.load(); });
  }
}

void Engine::abort() {
  if (generation_ != os::fork_generation()) return;
  shut(CloseReason::aborted);
  if (device_ == nullptr) disown_connections();
}

bool Engine::has_queued_work() const {
  return std::ranges::any_of(connector_.channels(), [](const auto& channel) {
    return channel->outgoing.has_queued_work() || channel->incoming.has_queued_work();
  });
}

bool Engine::may_wait_for_caller() const {
  if (generation_ != os::fork_generation() || !host::on_worker_thread()) return false;
  const Use in_use = use();
  return in_use && has_queued_work();
}

void Engine::close(bool finish_queued) {
  if (generation_ != os::fork_generation()) return;
  try {
    settle(finish_queued);
  } catch (...) {
    shut(CloseReason::aborted);
    free_connections();
    throw;
  }
  shut(CloseReason::closed);
  free_connections();
  if (finish_queued && ended_ == CloseReason::closed) failures_.report();
}

/// The waiting part of `close`.
void Engine::settle(bool finish_queued) {
  const Use in_use = use();
  if (!in_use) return;
  const auto each_queue = [&](const auto& visit) {
    for (const auto& channel : connector_.channels()) {
      visit(channel->outgoing);
      visit(channel->incoming);
    }
  };
  const auto is_idle = [&] { return !has_queued_work(); };
  if (finish_queued) {
    progress_until(connector_.doorbell(), each_queue, is_idle, /*other_bits=*/0,
                   /*count_unreached=*/true);
  }
  flush();
}

/// Waits until closing can lose no message that was sent. Host memory that a peer maps outlives
/// this process, so it needs no wait. Staging on our device, and the rings to another host, do not
/// outlive it.
void Engine::flush() {
  const Deadline deadline(settings_.timeout);
  for (const auto& channel : connector_.channels()) {
    const int peer = channel->ends.peer;
    const auto is_safe = [&] {
      return roster().same_host(peer) ? !channel->holds_unread_messages()
                                      : channel->delivered == channel->outgoing.published();
    };
    while (!channel->health.is_broken() && channel->health.departure() == CloseReason::none &&
           !is_safe()) {
      if (deadline.passed()) {
        fail(ErrorCode::runtime, "close: timed out after ", deadline.seconds(),
             " s waiting for rank ", peer, " to take its messages");
      }
      poll(nullptr, 0, std::min(deadline.next_sleep(), closing_poll_ms));
    }
  }
}

/// Fails whatever is still queued, tells the peers `why`, and stops the threads.
void Engine::shut(CloseReason why) {
  CloseReason open = CloseReason::none;
  ended_.compare_exchange_strong(open, why);
  const Use in_use = use();
  if (!in_use) return;
  connector_.shut(ended_, reason_for(ended_));
  progress_.stop();
}

/// Drops the engine's own reference to the connections. They are freed here or, if other calls are
/// running, by the last of those.
void Engine::disown_connections() {
  std::unique_lock held(owner_mutex_);
  const Use last = std::move(owner_);
  held.unlock();
}

void Engine::free_connections() {
  // Freeing staging memory waits for every transfer on the device. Another communicator's transfer
  // may depend on what this thread does next, so in that case the destructor frees the memory
  // instead.
  if (DeviceContext* device = device_; device != nullptr && device->has_queued_transfers()) return;
  disown_connections();
  // The other threads' calls have failed and are about to return. The wait has a limit because a
  // signal handler may close the engine from within such a call.
  constexpr Seconds longest_wait(1);
  for (const Deadline deadline(longest_wait); !is_freed_ && !deadline.passed();) {
    poll(nullptr, 0, closing_poll_ms);
  }
}

}  // namespace transduct::detail::comm
