#include "comm/network/network_proxy.hpp"

namespace transduct::detail::comm {

void NetworkProxy::attach(Channel& channel, UcxRoute route) {
  const std::lock_guard held(new_channels_mutex_);
  new_channels_.emplace_back(&channel, std::move(route));
  wakeup_.signal();
}

void NetworkProxy::stop() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  wakeup_.signal();
  thread_.join();
  const std::lock_guard held(transport_mutex_);
  transport_.reset();
}

bool NetworkProxy::progress(bool flush_acks) {
  if (!caller_progressed_.load(std::memory_order_relaxed)) caller_progressed_ = true;
  std::unique_lock held(transport_mutex_, std::try_to_lock);
  if (!held && flush_acks && !stopping_) held.lock();
  return held && !stopping_ && advance(flush_acks);
}

void NetworkProxy::resume_thread() {
  if (caller_progressed_.exchange(false) || paused_) wakeup_.signal();
}

/// The caller holds `transport_mutex_`.
bool NetworkProxy::advance(bool flush_acks) {
  {
    const std::lock_guard held(new_channels_mutex_);
    for (auto& [channel, route] : new_channels_) transport_->attach(*channel, std::move(route));
    new_channels_.clear();
  }
  return transport_->advance(flush_acks);
}

/// The proxy's thread.
void NetworkProxy::run() {
  for (Backoff backoff; !stopping_;) {
    if (caller_progressed_.exchange(false)) {
      pause_for_callers();
      backoff.reset();
    } else if (std::unique_lock held(transport_mutex_); advance(/*flush_acks=*/true)) {
      backoff.reset();
    } else {
      held.unlock();
      if (!backoff.spin()) sleep_until_traffic();
    }
  }
  constexpr Seconds longest_wait(1);  // A peer that is gone must not hold up closing.
  const std::lock_guard held(transport_mutex_);
  advance(/*flush_acks=*/true);  // The newest channels need endpoints too, to tell their peers.
  transport_->close(Deadline(longest_wait));
}

/// Leaves the work to the callers of `progress` for a moment, and then sends the acks that they
/// held back.
void NetworkProxy::pause_for_callers() {
  constexpr int pause_ms = 1;
  paused_ = true;
  pollfd watched{wakeup_.descriptor(), POLLIN, 0};
  if (poll(&watched, 1, pause_ms) > 0) wakeup_.clear();
  paused_ = false;
  const std::unique_lock held(transport_mutex_, std::try_to_lock);
  if (held) advance(/*flush_acks=*/true);
}

void NetworkProxy::sleep_until_traffic() {
  std::vector<pollfd> watched{{wakeup_.descriptor(), POLLIN, 0}};
  doorbell().arm(Doorbell::everything);
  {
    const std::lock_guard held(transport_mutex_);
    if (advance(/*flush_acks=*/true) || !transport_->prepare_to_sleep(watched)) return;
  }
  poll(watched.data(), watched.size(), static_cast<int>(longest_sleep.count()));
  wakeup_.clear();
}

}  // namespace transduct::detail::comm
