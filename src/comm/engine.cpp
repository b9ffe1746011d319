// How an Engine queues transfers and waits for them. engine_lifetime.cpp creates and closes it.
#include "comm/engine.hpp"

#include <algorithm>
#include <bitset>

#include "comm/validation.hpp"

namespace transduct::detail::comm {
namespace {

auto each_of(std::span<TransferQueue* const> queues) {
  return [queues](const auto& visit) {
    for (TransferQueue* queue : queues) visit(*queue);
  };
}

void add_once(std::vector<TransferQueue*>& queues, TransferQueue* queue) {
  if (std::ranges::find(queues, queue) == queues.end()) queues.push_back(queue);
}

bool is_blocking_on_host(const Call& call) {
  return !call.stream && call.transfer->message.device == nullptr;
}

/// Runs `wait`. If that throws, as on Ctrl-C, the caller may free its buffers with a message half
/// sent. So the channels of the queues that `for_queues` visits are then broken off, which fails
/// their transfers.
template <class ForQueues, class Wait>
void wait_or_break_off(const ForQueues& for_queues, const Wait& wait) {
  const auto break_off = [&](CloseReason why, const std::string& reason) {
    for_queues([&](TransferQueue& queue) {
      queue.health().break_off(why, reason);
      queue.inspect();
    });
  };
  try {
    wait();
  } catch (const Error& error) {
    break_off(CloseReason::failed, std::string("an earlier call failed: ") + error.what());
    throw;
  } catch (...) {
    break_off(CloseReason::interrupted, "an earlier transfer was interrupted");
    throw;
  }
}

/// Has the long sends of a group use narrow chunks, if the group exchanges long messages with many
/// ranks of this host. A group that only sends keeps the rings' whole room, so that it ends sooner.
void choose_chunks(std::span<const Call> calls, const Roster& roster) {
  constexpr std::size_t many_peers = 4;
  if (calls.size() < 2 * many_peers) return;
  const auto is_long = [&](const Message& message) {
    return message.bytes() >= Segment::local_chunk_bytes && message.device == nullptr &&
           roster.same_host(message.peer);
  };
  // Ranks whose numbers are 64 apart count as one, which at worst keeps the chunks wide.
  std::bitset<64> sent_to, received_from;
  for (const Call& call : calls) {
    const Message& message = call.transfer->message;
    if (is_long(message)) (message.sending ? sent_to : received_from).set(message.peer % 64);
  }
  if ((sent_to & received_from).count() < many_peers) return;
  for (const Call& call : calls) {
    const Message& message = call.transfer->message;
    call.transfer->narrow = message.sending && is_long(message);
  }
}

/// Gives a fence to each transfer of device memory. If one can't be had, all are given back.
void take_fences(std::span<const Call> calls) {
  try {
    for (const Call& call : calls) {
      if (DeviceContext* device = call.transfer->message.device)
        call.transfer->fence = device->take_fence();
    }
  } catch (...) {
    for (const Call& call : calls) {
      if (call.transfer->fence) call.transfer->message.device->put_back(call.transfer->fence);
    }
    throw;
  }
}

/// Queues all that the device does for a transfer: the write by which the user's stream says that
/// it has reached the fence, and the kernel that copies the message. That write starts the timeout,
/// so it is queued before any stream is made to wait.
void queue_on_device(const Call& call) {
  const Transfer& transfer = *call.transfer;
  const Message& message = transfer.message;
  DeviceContext& device = *message.device;
  device.arrive(call.stream ? call.stream : device.accelerator().default_stream(),
                call.transfer->fence);
  if (transfer.kernel != 0) {
    transfer.queue->copy_stream().launch(transfer.kernel, message.data, message.layout.get(),
                                         message.bytes(), message.sending);
  }
}

/// Runs on a stream after a transfer, and throws the transfer's failure for `synchronize` to
/// report.
void throw_unreported(const Transfer& transfer) {
  if (transfer.done && transfer.failure && !transfer.failure->reported) {
    throw QueuedError(transfer.failure);
  }
}

}  // namespace

void Engine::validate(const Message& message, const Stream& stream) const {
  check_message(message, settings_.size);
  check_stream(message, stream);
}

/// Sets the transfer's queue, after opening the channel and attaching the device if need be. The
/// transfer is not pushed yet.
void Engine::admit(Transfer& transfer) {
  const Message& message = transfer.message;
  try {
    Channel& channel = connector_.channel_to(message.peer);
    if (channel.health.is_broken()) fail(ErrorCode::runtime, channel.health.reason());
    if (message.device != nullptr) {
      DeviceContext* bound = nullptr;
      if (!device_.compare_exchange_strong(bound, message.device) && bound != message.device) {
        fail(ErrorCode::invalid_argument, "the buffer is on ",
             to_string(message.device->accelerator().device()), ", but this rank already uses ",
             to_string(bound->accelerator().device()));
      }
      attach(channel, *message.device);
      if (!attached_to_host_) attach_to_host(*message.device);
    }
    transfer.queue = message.sending ? &channel.outgoing : &channel.incoming;
  } catch (const Error& error) {
    fail(error.code(), message.describe(), ": ", error.what());
  }
}

void Engine::attach(Channel& channel, DeviceContext& device) const {
  const int peer = channel.ends.peer;
  channel.attach(device, roster().same_host(peer) && roster().members[peer].uses_device != 0);
}

/// Attaches the device to the channels of all ranks on this host, before the first transfer is
/// queued. Attaching later could deadlock: it may wait for every queued transfer, whose peer may in
/// turn be waiting for the call that attaches.
void Engine::attach_to_host(DeviceContext& device) {
  constexpr Seconds longest_wait(5);  // A rank that is stopped must not hold up the other pairs.
  connector_.open_local_channels(longest_wait);
  connector_.channel_to(settings_.rank);
  for (const auto& channel : connector_.channels()) {
    try {
      attach(*channel, device);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a call to that peer tries again.
    }
  }
  attached_to_host_ = true;
}

void Engine::transfer(Message message, const Stream& stream) {
  // A lone message to this rank itself could never end. `submit` has the check that refuses it.
  if (stream || message.device != nullptr || message.peer == settings_.rank) {
    const Call call{std::make_shared<Transfer>(std::move(message)), stream};
    return submit({&call, 1});
  }
  validate(message, stream);
  const Use in_use = use();
  check();
  Transfer transfer(std::move(message));
  admit(transfer);
  transfer.reached.store(true, std::memory_order_relaxed);
  transfer.queue->push_and_advance(transfer);
  const auto its_queue = each_of({&transfer.queue, 1});
  wait_or_break_off(its_queue, [&] {
    progress_until(connector_.doorbell(), its_queue, [&] { return transfer.done.load(); });
  });
  if (transfer.failure) transfer.failure->report();
}

/// The quick form of `submit`, for a group whose calls all block and all have host memory. The
/// calling thread moves the transfers, and keeps them alive.
void Engine::exchange(std::span<const Call> calls) {
  const Use in_use = use();
  for (const Call& call : calls) {
    const Message& message = call.transfer->message;
    check_message(message, settings_.size);
    if (const Channel* channel = in_use ? connector_.channel_if_open(message.peer) : nullptr) {
      (message.sending ? channel->outgoing : channel->incoming).prefetch(message.bytes());
    }
  }
  check_group(settings_.rank, calls);
  check();
  for (const Call& call : calls) admit(*call.transfer);
  choose_chunks(calls, roster());
  const auto for_all_queues = [&](const auto& visit) {
    for (const Call& call : calls) visit(*call.transfer->queue);
  };
  wait_or_break_off(for_all_queues, [&] {
    std::unique_lock held(order_mutex_);
    // Sends go first, because the peers are waiting for them.
    for (const bool sending : {true, false}) {
      for (const Call& call : calls) {
        if (call.transfer->message.sending != sending) continue;
        call.transfer->reached.store(true, std::memory_order_relaxed);
        call.transfer->queue->push_and_advance(*call.transfer);
      }
    }
    held.unlock();
    auto unfinished = calls.begin();
    const auto for_queues = [&](const auto& visit) {
      // Prefetching for all receives first lets their cache misses overlap. Without it they would
      // come one after another, since each queue takes a lock before it reads its ring.
      for (const Call& call : std::span(unfinished, calls.end())) {
        const Transfer& transfer = *call.transfer;
        if (!transfer.message.sending && !transfer.done) {
          transfer.queue->prefetch(transfer.message.bytes());
        }
      }
      for (const Call& call : std::span(unfinished, calls.end())) {
        if (!call.transfer->done) visit(*call.transfer->queue);
      }
    };
    progress_until(connector_.doorbell(), for_queues, [&] {
      while (unfinished != calls.end() && unfinished->transfer->done) ++unfinished;
      return unfinished == calls.end();
    });
  });
  for (const Call& call : calls) {
    if (call.transfer->failure) call.transfer->failure->report();
  }
}

void Engine::submit(std::span<const Call> calls) {
  if (std::ranges::all_of(calls, is_blocking_on_host)) return exchange(calls);
  for (const Call& call : calls) validate(call.transfer->message, call.stream);
  check_group(settings_.rank, calls);
  const Use in_use = use();
  check();
  const auto queues = std::make_shared<std::vector<TransferQueue*>>();
  for (const Call& call : calls) {
    admit(*call.transfer);
    add_once(*queues, call.transfer->queue);
  }
  choose_chunks(calls, roster());
  take_fences(calls);
  wait_or_break_off(each_of(*queues), [&] {
    std::unique_lock held(order_mutex_);
    for (const Call& call : calls) enter(call, /*detached=*/false);
    // A stream marks all of its transfers as reached before it waits for any, so that they progress
    // together.
    for (const Call& call : calls) {
      if (call.transfer->fence) {
        queue_on_device(call);
      } else if (call.stream && calls.size() > 1) {
        call.stream.launch([transfer = call.transfer] { transfer->reached = true; });
      }
    }
    for (const Call& call : calls) {
      if (call.stream) hold(call, queues);
    }
    held.unlock();

    for (const Call& call : calls) {
      if (call.stream) continue;
      const auto done = [&] { return call.transfer->done.load(); };
      if (call.transfer->in_background) {
        progress_.take_over_until(call.transfer->queue->doorbell_bit(), done);
      } else {
        progress_until(connector_.doorbell(), each_of(*queues), done);
      }
    }
  });
  for (const Call& call : calls) {
    if (!call.stream && call.transfer->failure) call.transfer->failure->report();
  }
}

/// Pushes a transfer to its queue. It is `detached` if it comes from `start`, so that neither the
/// caller nor a stream waits for it yet. The caller holds `order_mutex_`.
void Engine::enter(const Call& call, bool detached) {
  Transfer& transfer = *call.transfer;
  transfer.in_background = detached || transfer.fence;
  transfer.log = detached || call.stream ? &failures_ : nullptr;
  transfer.reached.store(!call.stream, std::memory_order_relaxed);
  // A transfer of device memory counts as awaited at once. It can block the driver, and with that
  // the very thread that would come to wait for it.
  transfer.awaited.store(!detached || transfer.fence, std::memory_order_relaxed);
  if (transfer.fence && transfer.message.count > 0) {
    transfer.kernel = transfer.queue->copy_stream().number_message();
  }
  if (transfer.in_background) progress_.start();
  transfer.self = call.transfer;
  transfer.entered = true;
  transfer.queue->push(transfer);
  if (transfer.fence) progress_.announce(/*urgent=*/true);
}

/// Makes the call's stream wait for its transfer. While a host stream waits, its worker thread
/// moves all of `queues`, which are those of the whole group.
void Engine::hold(const Call& call, const std::shared_ptr<std::vector<TransferQueue*>>& queues) {
  if (call.transfer->fence) {
    call.transfer->message.device->hold(call.stream, call.transfer->fence);
    // This work must not own the engine, whose destructor calls CUDA.
    call.stream.launch([transfer = call.transfer] { throw_unreported(*transfer); });
    return;
  }
  call.stream.launch([engine = shared_from_this(), transfer = call.transfer, queues] {
    transfer->reached = true;
    if (const Use in_use = engine->use()) {
      progress_until(in_use->connector.doorbell(), each_of(*queues),
                     [&] { return transfer->done.load(); });
    }
    throw_unreported(*transfer);
  });
}

void Engine::start(const Call& call) {
  Transfer& transfer = *call.transfer;
  validate(transfer.message, call.stream);
  const Use in_use = use();
  check();
  admit(transfer);
  take_fences({&call, 1});
  wait_or_break_off(each_of({&transfer.queue, 1}), [&] {
    std::unique_lock held(order_mutex_);
    enter(call, /*detached=*/true);
    if (transfer.fence) return queue_on_device(call);
    held.unlock();
    transfer.queue->advance();  // A short send ends here.
    if (!transfer.done) progress_.announce(/*urgent=*/false);
  });
}

bool Engine::wait(Transfer& transfer, Seconds limit) {
  if (!transfer.done) check_process();
  transfer.awaited = true;
  if (const Use in_use = use())
    return progress_.wait(transfer, transfer.queue->doorbell_bit(), limit);
  if (transfer.failure) transfer.failure->report();
  return true;
}

void Engine::wait_on(const Stream& stream, const std::shared_ptr<Transfer>& transfer) {
  if (transfer->done) {
    if (transfer->failure) transfer->failure->report();
    return;
  }
  require(transfer->fence && stream,
          "only a device stream can wait for a transfer, on that device");
  validate(transfer->message, stream);
  transfer->message.device->hold(stream, transfer->fence);
  const std::lock_guard held(order_mutex_);
  // Finished transfers are dropped only when the list is full, so that most calls don't scan it.
  if (held_for_.size() == held_for_.capacity()) {
    std::erase_if(held_for_, [](const auto& earlier) { return earlier->done.load(); });
  }
  held_for_.push_back(transfer);
}

}  // namespace transduct::detail::comm
