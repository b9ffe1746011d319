#include "comm/connector.hpp"

#include <strings.h>
#include <sys/random.h>

namespace transduct::detail::comm {
namespace {

/// The pause after accepting has failed for lack of files or memory.
constexpr int accept_retry_ms = 10;

/// Returns the handshake in a frame. Throws unless the frame is of this kind, and was sent to this
/// rank by another rank of this job.
Handshake handshake_in(const Frame& frame, FrameKind kind, const Roster& roster) {
  Handshake handshake;
  if (frame.preamble.kind != kind || !frame.starts_with(handshake) || handshake.from_rank < 0 ||
      handshake.from_rank >= roster.settings.size || handshake.from_rank == roster.settings.rank ||
      handshake.from_id != roster.members[handshake.from_rank].id ||
      handshake.to_id != roster.members[roster.settings.rank].id) {
    fail(ErrorCode::runtime, "a handshake is corrupt, or belongs to another job");
  }
  return handshake;
}

bool has_ucx_address(const Frame& frame) { return frame.body.size() > sizeof(Handshake); }

/// Throws unless both ranks give UCX the same sizes. UCX aborts a process that gets a segment which
/// is longer than it expects.
void check_segment_sizes(const Handshake& ours, const Frame& frame) {
  Handshake theirs;
  frame.starts_with(theirs);
  if (strncasecmp(ours.segment_sizes, theirs.segment_sizes, sizeof ours.segment_sizes) == 0) return;
  fail(ErrorCode::runtime, "UCX's segment sizes are '", printable(ours.segment_sizes), "' on rank ",
       ours.from_rank, " but '", printable(theirs.segment_sizes), "' on rank ", theirs.from_rank,
       ": give all ranks the same UCX_NET_DEVICES, UCX_TCP_TX_SEG_SIZE and UCX_TCP_RX_SEG_SIZE");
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

Connector::Connector(Roster roster, bool prefers_ucx)
    : roster_(std::move(roster)),
      prefers_ucx_(prefers_ucx),
      by_peer_(roster_.members.size()),
      channels_(roster_.members.size()),
      connecting_(roster_.members.size()),
      server_([this] { serve(); }) {}

Connector::~Connector() { shut(CloseReason::closed, "the communicator is closed"); }

void Connector::open_local_channels(Seconds longest_wait) {
  const Deadline deadline(std::min(longest_wait, roster_.settings.timeout));
  for (int peer = 0; peer < roster_.settings.size && !deadline.passed(); ++peer) {
    if (peer == rank_ || !roster_.same_host(peer)) continue;
    try {
      open(peer, deadline);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a call to that peer tries again.
    }
  }
}

/// Returns the channel to `peer`, once this thread, another thread or the peer has made it.
Channel& Connector::open(int peer, const Deadline& deadline) {
  std::unique_lock held(mutex_);
  for (bool requested = false; by_peer_[peer] == nullptr;) {
    if (is_shut_) fail(ErrorCode::runtime, shut_reason_);
    if (peer == rank_) {
      install(std::make_unique<Channel>(ends(peer, doorbell_), Segment::create(), Descriptor()));
    } else if (!requested && !connecting_[peer]) {
      requested = true;
      connecting_[peer] = true;
      held.unlock();
      const auto stop_connecting = [&] {
        held.lock();
        connecting_[peer] = false;
        changed_.notify_all();
      };
      try {
        request_channel(peer, deadline);
        stop_connecting();
      } catch (const Error&) {
        stop_connecting();
        // The peer may have opened the channel itself, sent its messages, and left. That is no
        // error.
        if (by_peer_[peer] == nullptr) throw;
      } catch (...) {
        stop_connecting();
        throw;
      }
    } else if (deadline.passed()) {
      fail(ErrorCode::runtime, "timed out after ", deadline.seconds(), " s waiting for rank ",
           peer);
    } else if (changed_.wait_for(held, longest_sleep) == std::cv_status::timeout) {
      // The peer was connecting at the same time and may have failed, so this rank asks again.
      requested = false;
      held.unlock();
      check_interruption();
      held.lock();
    }
  }
  return *by_peer_[peer];
}

/// Sends an `open` frame to `peer` and installs the channel, unless the peer's own request wins.
void Connector::request_channel(int peer, const Deadline& deadline) {
  Descriptor socket = connect_to(address_of(peer, roster_), deadline);
  if (!socket || is_foreign(socket)) throw PeerAbsent(peer);
  PendingChannel ours = prepare(peer, prefers_ucx_);
  const std::string& token = roster_.settings.token;
  if (ours.proxy != nullptr) {
    send_frame(socket, FrameKind::open, ours.body(), deadline, token);
  } else {
    ours.segment = Segment::create();
    send_frame(socket, FrameKind::open, ours.body(), deadline, token,
               {doorbell_memory_.descriptor(), ours.segment.memory->descriptor()});
  }
  // The wait is in short steps, so that `shut` need not wait for a silent peer's answer.
  while (!wait_for(socket, POLLIN, Deadline(longest_sleep)) && !deadline.passed()) {
    if (is_shut_) return;
  }
  Frame theirs = Frame::answer_of(peer, socket, deadline);
  if (theirs.preamble.kind == FrameKind::crossed) return;
  if (handshake_in(theirs, FrameKind::opened, roster_).from_rank != peer) {
    fail(ErrorCode::runtime, "another rank answered for rank ", peer);
  }
  if (ours.proxy != nullptr && !has_ucx_address(theirs)) ours.proxy = &proxy(/*with_ucx=*/false);
  std::unique_ptr<Channel> channel = complete(peer, ours, theirs, socket);
  const std::lock_guard held(mutex_);
  if (is_shut_ || by_peer_[peer] != nullptr) return;
  attach_endpoint(*channel, ours, theirs);
  install(std::move(channel));
}

std::string Connector::describe_absence(int peer) const {
  if (const Channel* channel = by_peer_[peer]) {
    const Health& health = channel->health;
    return health.departure() == CloseReason::none ? "" : health.describe_departure();
  }
  const Deadline deadline(longest_sleep);
  const bool refused = !connect_to(address_of(peer, roster_), deadline) && !deadline.passed();
  return refused ? PeerAbsent(peer).what() : "";
}

/// Answers a peer's `open` frame, and installs the channel.
void Connector::answer(Client& client) {
  Frame& theirs = client.frame;
  theirs.check_version();
  const auto peer = static_cast<int>(handshake_in(theirs, FrameKind::open, roster_).from_rank);
  if (Address::of(client.socket).is_local() != roster_.same_host(peer)) {
    fail(ErrorCode::runtime, "rank ", peer, " called by the wrong transport");
  }
  PendingChannel ours = prepare(peer, prefers_ucx_ && has_ucx_address(theirs));
  if (ours.proxy == nullptr) {
    if (theirs.files.size() != 2) fail(ErrorCode::runtime, "a handshake came without its memory");
    ours.segment = {std::make_shared<SharedMemory>(std::move(theirs.files[1]),
                                                   Segment::size(Segment::local_chunk_bytes)),
                    Segment::local_chunk_bytes};
  }
  // A peer that has given up will connect again, but TCP would still take our answer to it.
  if (wait_for(client.socket, POLLRDHUP, Deadline(Seconds::zero()))) return;
  const Deadline deadline(longest_sleep);  // A new socket takes an answer at once.
  const std::lock_guard held(mutex_);
  // When both sides ask at once, the lower rank's request is served and the other is turned down.
  if (by_peer_[peer] != nullptr || (connecting_[peer] && rank_ < peer)) {
    send_frame(client.socket, FrameKind::crossed, {}, deadline);
    return;
  }
  std::unique_ptr<Channel> channel = complete(peer, ours, theirs, client.socket);
  const Descriptor& socket = channel->health.socket();
  bool answered = false;
  if (ours.proxy != nullptr) {
    answered = send_frame(socket, FrameKind::opened, ours.body(), deadline);
  } else {
    answered = send_frame(socket, FrameKind::opened, ours.body(), deadline, {},
                          {doorbell_memory_.descriptor()});
  }
  if (!answered) return;
  attach_endpoint(*channel, ours, theirs);
  install(std::move(channel));
}

/// Makes this rank's handshake. For a peer on another host, it also makes the rings, and finds the
/// proxy.
Connector::PendingChannel Connector::prepare(int peer, bool with_ucx) {
  PendingChannel ours;
  ours.handshake = {roster_.members[rank_].id, roster_.members[peer].id, 0, rank_};
  if (roster_.same_host(peer)) return ours;
  checked(static_cast<int>(getrandom(&ours.handshake.key, sizeof ours.handshake.key, 0)),
          "getrandom");
  ours.proxy = &proxy(with_ucx);
  ours.proxy->description().segment_sizes.copy(ours.handshake.segment_sizes,
                                               sizeof Handshake::segment_sizes);
  ours.segment = Segment::for_network();
  return ours;
}

/// Returns the proxy of UCX or of TCP, which it starts if need be.
NetworkProxy& Connector::proxy(bool with_ucx) {
  const std::lock_guard held(proxy_mutex_);
  if (is_shut_) fail(ErrorCode::runtime, shut_reason_);
  std::optional<NetworkProxy>& found = with_ucx ? ucx_proxy_ : tcp_proxy_;
  return found ? *found : found.emplace(with_ucx ? make_ucx_transport() : make_tcp_transport());
}

/// Makes the channel from both sides' handshakes. The channel takes `socket`, unless this throws.
std::unique_ptr<Channel> Connector::complete(int peer, const PendingChannel& pending, Frame& theirs,
                                             Descriptor& socket) {
  if (pending.proxy != nullptr) {
    if (!pending.proxy->uses_channel_socket()) check_segment_sizes(pending.handshake, theirs);
    TransferQueue::Ends through_proxy = ends(peer, pending.proxy->doorbell());
    through_proxy.proxy = pending.proxy;
    return std::make_unique<Channel>(through_proxy, pending.segment, std::move(socket));
  }
  if (theirs.files.empty()) {
    fail(ErrorCode::runtime, "the handshake of rank ", peer, " is incomplete");
  }
  auto doorbell =
      std::make_unique<SharedMemory>(std::move(theirs.files[0]), sizeof(Doorbell::Words));
  const TransferQueue::Ends both = ends(peer, Doorbell(doorbell->data()));
  return std::make_unique<Channel>(both, pending.segment, std::move(socket), std::move(doorbell));
}

TransferQueue::Ends Connector::ends(int peer, Doorbell peer_doorbell) const {
  return {rank_, peer, doorbell_, peer_doorbell, roster_.settings.timeout};
}

void Connector::attach_endpoint(Channel& channel, const PendingChannel& pending,
                                const Frame& theirs) {
  if (pending.proxy == nullptr) return;
  Handshake handshake;
  theirs.starts_with(handshake);
  pending.proxy->attach(
      channel, {theirs.body.substr(sizeof handshake), pending.handshake.key, handshake.key});
}

/// Makes a finished channel visible to all threads. The caller holds `mutex_`.
void Connector::install(std::unique_ptr<Channel> channel) {
  Channel* const installed = channel.get();
  channels_[channel_count_] = std::move(channel);
  ++channel_count_;
  by_peer_[installed->ends.peer] = installed;
  changed_.notify_all();
  wakeup_.signal();
  // The peer may have written to the new channel already.
  doorbell_.ring(doorbell_bits::all_queues);
}

/// The connector's thread. It answers requests for channels, and notes the peers that leave.
void Connector::serve() {
  std::vector<pollfd> watched;
  while (!is_shut_) {
    const auto open = channels();
    watched.clear();
    for (const auto& channel : open) {
      const Health& health = channel->health;
      watched.push_back({health.awaits_close_reason() ? health.socket().get() : -1, POLLIN, 0});
    }
    watched.push_back({wakeup_.descriptor(), POLLIN, 0});
    std::list<Client> clients;
    try {
      clients = roster_.listener.admit(watched, /*milliseconds=*/-1);
    } catch (const std::exception&) {
      poll(nullptr, 0, accept_retry_ms);  // The connecting peer waits, or times out.
    }
    wakeup_.clear();
    for (std::size_t i = 0; i < open.size(); ++i) {
      if (watched[i].revents != 0) open[i]->health.read_close_reason();
    }
    for (Client& client : clients) {
      try {
        answer(client);
      } catch (const std::exception& error) {
        send_refusal(client.socket, error.what());
      }
    }
  }
}

void Connector::shut(CloseReason why, const std::string& reason) {
  std::call_once(shutting_, [&] {
    {
      const std::lock_guard held(mutex_);
      shut_reason_ = reason;
      is_shut_ = true;
    }
    changed_.notify_all();
    wakeup_.signal();
    server_.join();
    roster_.listener.close();
    for (const auto& channel : channels()) channel->shut(why, reason);
    const std::lock_guard held(proxy_mutex_);
    if (tcp_proxy_) tcp_proxy_->stop();
    if (ucx_proxy_) ucx_proxy_->stop();
  });
}

}  // namespace transduct::detail::comm
