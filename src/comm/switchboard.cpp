#include "comm/switchboard.hpp"

#include <sys/random.h>

namespace transduct::detail::comm {
namespace {

/// The pause after accepting has failed for lack of files or memory.
constexpr int accept_retry_ms = 10;

/// Checks that a frame is of this kind, and from a rank of this job to this one.
Opening opening_in(const Frame& frame, FrameKind kind, const Roster& roster) {
  Opening opening;
  if (frame.preamble.kind != kind || !frame.starts_with(opening) || opening.from_rank < 0 ||
      opening.from_rank >= roster.settings.size || opening.from_rank == roster.settings.rank ||
      opening.from_id != roster.members[opening.from_rank].id ||
      opening.to_id != roster.members[roster.settings.rank].id) {
    fail(ErrorCode::runtime, "a handshake is corrupt, or belongs to another job");
  }
  return opening;
}

Address address_of(int peer, const Roster& roster) {
  const Member& member = roster.members[peer];
  if (roster.same_host(peer)) return Address::local(member.id);
  if (member.port == 0) {
    fail(ErrorCode::unsupported, "rank ", peer,
         " is on another host, which needs a tcp:// rendezvous and a token");
  }
  return Address::tcp(printable(member.ip), static_cast<std::uint16_t>(member.port));
}

}  // namespace

Switchboard::Switchboard(Roster roster)
    : roster_(std::move(roster)),
      by_peer_(roster_.members.size()),
      channels_(roster_.members.size()),
      dialing_(roster_.members.size()),
      server_([this] { serve(); }) {}

Switchboard::~Switchboard() { shut(Farewell::closed, "the communicator is closed"); }

void Switchboard::open_local_channels(Seconds patience) {
  const Deadline deadline(std::min(patience, roster_.settings.timeout));
  for (int peer = 0; peer < roster_.settings.size && !deadline.passed(); ++peer) {
    if (peer == rank_ || !roster_.same_host(peer)) continue;
    try {
      open(peer, deadline);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a call to that peer tries again.
    }
  }
}

Channel& Switchboard::open(int peer, const Deadline& deadline) {
  std::unique_lock held(mutex_);
  for (bool dialed = false; by_peer_[peer] == nullptr;) {
    if (is_shut_) fail(ErrorCode::runtime, shut_reason_);
    if (peer == rank_) {
      install(std::make_unique<Channel>(ends(peer, bell_),
                                        Segment::create(Segment::local_chunk_bytes), Descriptor()));
    } else if (!dialed && !dialing_[peer]) {
      dialed = true;
      dialing_[peer] = true;
      held.unlock();
      const auto hang_up = [&] {
        held.lock();
        dialing_[peer] = false;
        changed_.notify_all();
      };
      try {
        dial(peer, deadline);
        hang_up();
      } catch (const Error&) {
        hang_up();
        // The peer may have opened the channel, sent, and left.
        if (by_peer_[peer] == nullptr) throw;
      } catch (...) {
        hang_up();
        throw;
      }
    } else if (deadline.passed()) {
      fail(ErrorCode::runtime, "timed out after ", deadline.seconds(), " s waiting for rank ",
           peer);
    } else if (changed_.wait_for(held, longest_sleep) == std::cv_status::timeout) {
      dialed = false;  // The peer was connecting at the same time, and may have failed.
      held.unlock();
      check_interruption();
      held.lock();
    }
  }
  return *by_peer_[peer];
}

void Switchboard::dial(int peer, const Deadline& deadline) {
  Descriptor socket = connect_to(address_of(peer, roster_), deadline);
  if (!socket || is_foreign(socket)) throw PeerAbsent(peer);
  Draft ours = draft(peer, socket);
  const std::string& token = roster_.settings.token;
  if (ours.relay != nullptr) {
    send_frame(socket, FrameKind::open, bytes_of(ours.opening) + ours.relay->address(), deadline,
               token);
  } else {
    ours.segment = Segment::create(Segment::local_chunk_bytes);
    send_frame(socket, FrameKind::open, bytes_of(ours.opening), deadline, token,
               {bell_memory_.descriptor(), ours.segment.memory->descriptor()});
  }
  // Abort must not have to wait for a silent peer's answer.
  while (!wait_for(socket, POLLIN, Deadline(longest_sleep)) && !deadline.passed()) {
    if (is_shut_) return;
  }
  Frame theirs = Frame::answer_of(peer, socket, deadline);
  if (theirs.preamble.kind == FrameKind::crossed) return;
  if (opening_in(theirs, FrameKind::opened, roster_).from_rank != peer) {
    fail(ErrorCode::runtime, "another rank answered for rank ", peer);
  }
  std::unique_ptr<Channel> channel = complete(peer, ours, theirs, socket);
  const std::lock_guard held(mutex_);
  if (is_shut_ || by_peer_[peer] != nullptr) return;
  carry(*channel, ours, theirs);
  install(std::move(channel));
}

std::string Switchboard::describe_absence(int peer) const {
  if (const Channel* channel = by_peer_[peer]) {
    const Health& health = channel->health;
    return health.departure() == Farewell::none ? "" : health.describe_departure();
  }
  const Deadline deadline(longest_sleep);
  const bool refused = !connect_to(address_of(peer, roster_), deadline) && !deadline.passed();
  return refused ? PeerAbsent(peer).what() : "";
}

void Switchboard::answer(Visitor& visitor) {
  Frame& theirs = visitor.frame;
  theirs.check_version();
  const auto peer = static_cast<int>(opening_in(theirs, FrameKind::open, roster_).from_rank);
  if (Address::of(visitor.socket).is_local() != roster_.same_host(peer)) {
    fail(ErrorCode::runtime, "rank ", peer, " called by the wrong transport");
  }
  Draft ours = draft(peer, visitor.socket);
  if (ours.relay == nullptr) {
    if (theirs.files.size() != 2) fail(ErrorCode::runtime, "a handshake came without its memory");
    ours.segment = {std::make_shared<SharedMemory>(std::move(theirs.files[1]),
                                                   Segment::size(Segment::local_chunk_bytes)),
                    Segment::local_chunk_bytes};
  }
  // TCP would take our answer even for a caller that has given up, and will call again.
  if (wait_for(visitor.socket, POLLRDHUP, Deadline(Seconds::zero()))) return;
  const Deadline deadline(longest_sleep);  // A new socket takes an answer at once.
  const std::lock_guard held(mutex_);
  // When both sides ask at once, the lower rank's request stands.
  if (by_peer_[peer] != nullptr || (dialing_[peer] && rank_ < peer)) {
    send_frame(visitor.socket, FrameKind::crossed, {}, deadline);
    return;
  }
  std::unique_ptr<Channel> channel = complete(peer, ours, theirs, visitor.socket);
  const Descriptor& socket = channel->health.socket();
  bool answered = false;
  if (ours.relay != nullptr) {
    answered = send_frame(socket, FrameKind::opened, bytes_of(ours.opening) + ours.relay->address(),
                          deadline);
  } else {
    answered = send_frame(socket, FrameKind::opened, bytes_of(ours.opening), deadline, {},
                          {bell_memory_.descriptor()});
  }
  if (!answered) return;
  carry(*channel, ours, theirs);
  install(std::move(channel));
}

Switchboard::Draft Switchboard::draft(int peer, const Descriptor& socket) {
  Draft ours;
  ours.opening = {roster_.members[rank_].id, roster_.members[peer].id, 0, rank_};
  if (roster_.same_host(peer)) return ours;
  checked(static_cast<int>(getrandom(&ours.opening.key, sizeof ours.opening.key, 0)), "getrandom");
  const std::lock_guard held(relay_mutex_);
  if (is_shut_) fail(ErrorCode::runtime, shut_reason_);
  if (!relay_) relay_ = Relay::start(Address::of(socket));
  ours.relay = relay_.get();
  ours.segment = Segment::create(Segment::network_chunk_bytes, Ring::Layout::interleaved);
  return ours;
}

/// Takes `socket` only if it succeeds.
std::unique_ptr<Channel> Switchboard::complete(int peer, const Draft& draft, Frame& theirs,
                                               Descriptor& socket) {
  if (draft.relay != nullptr ? theirs.body.size() == sizeof(Opening) : theirs.files.empty()) {
    fail(ErrorCode::runtime, "the handshake of rank ", peer, " is incomplete");
  }
  if (draft.relay != nullptr) {
    Lane::Ends relayed = ends(peer, draft.relay->bell());
    relayed.carrier = draft.relay;
    return std::make_unique<Channel>(relayed, draft.segment, std::move(socket));
  }
  auto bell = std::make_unique<SharedMemory>(std::move(theirs.files[0]), sizeof(Bell::Words));
  const Lane::Ends both = ends(peer, Bell(bell->data()));
  return std::make_unique<Channel>(both, draft.segment, std::move(socket), std::move(bell));
}

Lane::Ends Switchboard::ends(int peer, Bell peer_bell) const {
  return {rank_, peer, bell_, peer_bell, roster_.settings.timeout};
}

void Switchboard::carry(Channel& channel, const Draft& draft, const Frame& theirs) {
  if (draft.relay == nullptr) return;
  Opening opening;
  theirs.starts_with(opening);
  draft.relay->carry(channel, {theirs.body.substr(sizeof opening), draft.opening.key, opening.key});
}

/// Publishes a finished channel. The caller holds `mutex_`.
void Switchboard::install(std::unique_ptr<Channel> channel) {
  Channel* const installed = channel.get();
  channels_[channel_count_] = std::move(channel);
  ++channel_count_;
  by_peer_[installed->ends.peer] = installed;
  changed_.notify_all();
  wakeup_.signal();
  bell_.ring(bell_bits::all_lanes);  // The peer may have written to it already.
}

void Switchboard::serve() {
  std::vector<pollfd> watched;
  while (!is_shut_) {
    const auto open = channels();
    watched.clear();
    for (const auto& channel : open) {
      const bool present = channel->health.departure() == Farewell::none;
      watched.push_back({present ? channel->health.socket().get() : -1, POLLIN, 0});
    }
    watched.push_back({wakeup_.descriptor(), POLLIN, 0});
    std::list<Visitor> visitors;
    try {
      visitors = roster_.doorway.admit(watched, /*milliseconds=*/-1);
    } catch (const std::exception&) {
      poll(nullptr, 0, accept_retry_ms);  // The connecting peer waits, or times out.
    }
    wakeup_.clear();
    for (std::size_t i = 0; i < open.size(); ++i) {
      if (watched[i].revents != 0) open[i]->health.hear_farewell();
    }
    for (Visitor& visitor : visitors) {
      try {
        answer(visitor);
      } catch (const std::exception& error) {
        send_refusal(visitor.socket, error.what());
      }
    }
  }
}

void Switchboard::shut(Farewell farewell, const std::string& reason) {
  std::call_once(shutting_, [&] {
    {
      const std::lock_guard held(mutex_);
      shut_reason_ = reason;
      is_shut_ = true;
    }
    changed_.notify_all();
    wakeup_.signal();
    server_.join();
    roster_.doorway.close();
    for (const auto& channel : channels()) channel->shut(farewell, reason);
    const std::lock_guard held(relay_mutex_);
    if (relay_) relay_->stop();
  });
}

}  // namespace transduct::detail::comm
