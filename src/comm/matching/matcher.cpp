#include "comm/matching/matcher.hpp"

#include "comm/validation.hpp"

namespace transduct::detail::comm {

const char* reason_for_shutting(CloseReason why) {
  return why == CloseReason::aborted ? "the process group was aborted"
                                     : "the process group was destroyed";
}

Matcher::Matcher(Roster roster)
    : connector_(std::move(roster)), by_peer_(connector_.roster().members.size()) {}

std::shared_ptr<Matcher> Matcher::create(Roster roster) {
  return {new Matcher(std::move(roster)), [](const Matcher* matcher) {
            if (matcher->generation_ == os::fork_generation()) delete matcher;
          }};
}

/// Takes the mutex. A thread that is copying would retake it as soon as it let go, so `lockers_`
/// tells that thread to stand back.
std::unique_lock<std::mutex> Matcher::lock() {
  ++lockers_;
  std::unique_lock held(mutex_);
  --lockers_;
  return held;
}

void Matcher::check_usable() const {
  if (generation_ != os::fork_generation()) {
    fail(ErrorCode::runtime,
         "this process group was made before a fork, and stays with the parent");
  }
  if (ended_ != CloseReason::none) fail(ErrorCode::runtime, reason_for_shutting(ended_));
}

void Matcher::start(const std::shared_ptr<Transfer>& transfer) {
  const Message& message = transfer->message;
  require(message.device == nullptr, message.verb(), ": a matcher takes only host memory");
  check_usable();
  if (!message.sending && message.peer == any_source) {
    check_buffer(message);
    watch_peers();
  } else {
    check_message(message, roster().settings.size);
    try {
      connector_.channel_to(message.peer);
    } catch (const Error& error) {
      fail(error.code(), message.describe(), ": ", error.what());
    }
  }
  progress_.start();
  {
    const auto held = lock();
    check_usable();
    adopt_channels();
    transfer->entered = true;
    if (message.sending) {
      by_peer_[message.peer]->send(transfer);
    } else {
      post(transfer);
    }
    advance_with_proxy();  // A short send within a host ends here.
  }
  if (busy_) progress_.announce(/*urgent=*/false);
}

bool Matcher::reaches_other_host(Seconds limit) {
  int peer = roster().settings.rank;
  do {
    peer = (peer + 1) % roster().settings.size;
  } while (roster().same_host(peer) && peer != roster().settings.rank);
  try {
    connector_.open(peer, Deadline(limit));
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool Matcher::wait(Transfer& transfer, Seconds limit) {
  if (!transfer.done && generation_ != os::fork_generation()) check_usable();
  return progress_.wait(transfer, doorbell_bit(), limit);
}

void Matcher::withdraw(Transfer& transfer, CloseReason why, const std::string& reason) {
  if (generation_ != os::fork_generation()) return;
  const auto held = lock();
  if (transfer.done) return;
  if (unmatched_.posted.remove_if(
          [&](int, const auto& receive) { return receive.get() == &transfer; }) > 0) {
    finish_transfer(transfer, reason, doorbell());
  } else {
    PeerLink& link = *by_peer_[transfer.message.sending ? transfer.message.peer : transfer.sender];
    link.break_off(why, reason);
    forget(link);
  }
  advance_locked();
}

/// Opens a channel to each peer of this host, so that a receive from any source learns when a peer
/// dies. A peer that closes in order opens channels first (see `shut`). So a peer that is absent
/// and has left no channel has died.
void Matcher::watch_peers() {
  if (watching_) return;
  for (int peer = 0; peer < roster().settings.size; ++peer) {
    if (peer == roster().settings.rank || !roster().same_host(peer)) continue;
    try {
      connector_.channel_to(peer);
    } catch (const Error&) {
      const std::string absence = connector_.describe_absence(peer);
      if (absence.empty()) throw;
      const auto held = lock();
      const bool is_lost = connector_.channel_if_open(peer) == nullptr;
      if (is_lost && unreported_loss_.empty()) unreported_loss_ = absence;
    }
  }
  watching_ = true;
}

std::vector<std::string> Matcher::departures() const {
  std::vector<std::string> found;
  for (int peer = 0; peer < roster().settings.size; ++peer) {
    if (peer == roster().settings.rank) continue;
    if (!roster().same_host(peer) && connector_.channel_if_open(peer) == nullptr) continue;
    std::string absence = connector_.describe_absence(peer);
    if (!absence.empty()) found.push_back(std::move(absence));
  }
  return found;
}

void Matcher::shut(CloseReason why) {
  if (generation_ != os::fork_generation()) return;
  CloseReason open = CloseReason::none;
  const bool is_first = ended_.compare_exchange_strong(open, why);
  if (is_first && why == CloseReason::closed) {
    // The reason for closing travels on channels, and a peer that has no channel would take this
    // rank for dead.
    constexpr Seconds longest_wait(1);
    const os::InterruptionScope uninterrupted(nullptr);
    connector_.open_local_channels(longest_wait);
    // A short send that nobody has awaited is delivered, as it is on one host.
    const Deadline deadline(longest_wait);
    progress_.take_over_until(doorbell_bit(), [&] {
      const auto held = lock();
      return std::ranges::none_of(links_, &PeerLink::awaits_ack) || deadline.passed();
    });
  }
  connector_.shut(ended_, reason_for_shutting(ended_));
  progress_.stop();
  const auto held = lock();
  fail_receives_from(any_source, reason_for_shutting(ended_));
  advance_locked();
  unmatched_.unexpected = {};
}

bool Matcher::advance() {
  if (lockers_ > 0) return false;
  const std::unique_lock held(mutex_, std::try_to_lock);
  return held && advance_with_proxy();
}

/// Advances the links, and then does the work of the proxy's thread, if there is a proxy.
bool Matcher::advance_with_proxy() {
  const bool moved = advance_locked();
  if (proxy_ == nullptr) return moved;
  bool is_ack_awaited = false;
  for (const auto& link : links_) is_ack_awaited |= link->take_arrival();
  return proxy_->progress(/*flush_acks=*/is_ack_awaited) || moved;
}

TransferQueue::Inspection Matcher::inspect(bool) {
  const auto held = lock();
  const bool moved = advance_locked();
  if (proxy_ != nullptr) proxy_->resume_thread();
  return {.moved = moved};
}

bool Matcher::advance_locked() {
  adopt_channels();
  bool moved = false, busy = false;
  for (const auto& link : links_) {
    if (link->advance()) {
      moved = true;
      if (!link->ending().empty()) forget(*link);
    }
    busy = busy || link->is_busy();
  }
  if (awaits_any_source_) check_sources();
  busy_ = busy || !unmatched_.posted.empty();
  return moved;
}

/// Makes a link for each new channel, whether this rank or the peer opened it.
void Matcher::adopt_channels() {
  for (const auto& channel : connector_.channels().subspan(links_.size())) {
    links_.push_back(std::make_unique<PeerLink>(*channel, unmatched_));
    by_peer_[channel->ends.peer] = links_.back().get();
    if (channel->ends.proxy != nullptr) proxy_ = channel->ends.proxy;
  }
}

/// Gives a receive the oldest unexpected message that matches it, or else posts it to wait for one.
void Matcher::post(const std::shared_ptr<Transfer>& receive) {
  const int source = receive->message.peer;
  if (auto unexpected = unmatched_.unexpected.take(receive->message.tag, source)) {
    by_peer_[unexpected->peer]->deliver(unexpected->item.packet, unexpected->item.data.data(),
                                        receive);
  } else if (source != any_source && !by_peer_[source]->ending().empty()) {
    finish_transfer(*receive, by_peer_[source]->ending(), doorbell());
  } else {
    unmatched_.posted.add(receive->message.tag, source, receive);
    if (source == any_source) awaits_any_source_ = true;
  }
}

/// Drops the requests to send of a link that has ended, and fails the receives that wait for its
/// peer. The eager messages that it brought can still be received.
void Matcher::forget(const PeerLink& link) {
  unmatched_.unexpected.remove_if([&](int peer, const Unmatched::Unexpected& unexpected) {
    return peer == link.peer() && unexpected.packet.kind == Packet::Kind::request_to_send;
  });
  fail_receives_from(link.peer(), link.ending());
  if (link.has_lost_peer() && unreported_loss_.empty()) unreported_loss_ = link.ending();
}

/// Fails the posted receives that name `source`, and returns whether there were any.
bool Matcher::fail_receives_from(int source, const std::string& problem) {
  const auto fail_if_from_source = [&](int peer, const std::shared_ptr<Transfer>& receive) {
    if (peer == source) finish_transfer(*receive, problem, doorbell());
    return peer == source;
  };
  return unmatched_.posted.remove_if(fail_if_from_source) > 0;
}

/// Fails the receives from any source if a peer was lost, since they may be waiting for that very
/// peer. That happens only once for each loss, so the program may go on with the other peers. Such
/// receives also fail if no peer is left. Nothing is known of a rank on another host that has no
/// channel, so it counts as present.
void Matcher::check_sources() {
  const int rank = roster().settings.rank;
  bool deserted = roster().settings.size > 1;
  for (int peer = 0; deserted && peer < roster().settings.size; ++peer) {
    if (peer == rank) continue;
    deserted = by_peer_[peer] ? !by_peer_[peer]->ending().empty() : roster().same_host(peer);
  }
  if (unreported_loss_.empty() && !deserted) return;
  std::string problem = unreported_loss_;
  if (problem.empty()) {
    problem = "no other rank is left";
    for (int peer = 0; peer < roster().settings.size; ++peer) {
      if (peer == rank) continue;
      problem += "; " + (by_peer_[peer] ? by_peer_[peer]->ending() : PeerAbsent(peer).what());
    }
  }
  if (fail_receives_from(any_source, problem)) unreported_loss_.clear();
  awaits_any_source_ = false;
}

}  // namespace transduct::detail::comm
