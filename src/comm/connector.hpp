#pragma once

#include <condition_variable>
#include <optional>
#include <span>
#include <thread>

#include "comm/channel/channel.hpp"
#include "comm/network/network_proxy.hpp"
#include "comm/rendezvous/rendezvous.hpp"

namespace transduct::detail::comm {

/// The body of an `open` or an `opened` frame. On one host, both frames carry the descriptor of the
/// sender's doorbell, and `open` also carries that of the rings. Between hosts, a sender that wants
/// UCX appends its UCX address, and `key` is the tag under which it expects its chunks. The channel
/// uses UCX only if both frames have an address, and otherwise TCP.
struct Handshake {
  std::uint64_t from_id = 0;  ///< The sender's `Member::id`. The ids tell this job from others.
  std::uint64_t to_id = 0;
  std::uint64_t key = 0;
  std::int64_t from_rank = 0;
  char segment_sizes[32] = {};  ///< With UCX, see `NetworkTransport::Description`.
};

/// The error for a peer at whose address nobody listens. The class only keeps the wording in one
/// place: no caller catches it by its type.
class PeerAbsent final : public Error {
 public:
  explicit PeerAbsent(int peer)
      : Error(ErrorCode::runtime,
              "rank " + std::to_string(peer) + " has died, has closed, or can't be reached") {}
};

/// Opens and owns a rank's channels. A channel is made on first use, by whichever side needs it:
/// that side connects to the other's socket and sends an `open` frame, and gets `opened` in answer.
/// If both sides ask at once, the lower rank's request is served, and the other gets `crossed`.
///
/// A thread gives those answers, so a peer need not wait for this rank to make a call. The same
/// thread watches the sockets that carry no data, and so sees a peer close or die; see Health.
class Connector {
 public:
  /// If `prefers_ucx`, channels to other hosts use UCX with the peers that prefer it too.
  explicit Connector(Roster roster, bool prefers_ucx = false);
  ~Connector();

  const Roster& roster() const { return roster_; }
  const Doorbell& doorbell() const { return doorbell_; }

  Channel* channel_if_open(int peer) const {
    return by_peer_[peer].load(std::memory_order_acquire);
  }

  /// Returns the channel to `peer`, which may be this rank itself, and opens it if need be. If that
  /// fails, nothing is kept and the next call tries again.
  Channel& channel_to(int peer) {
    Channel* channel = channel_if_open(peer);
    return channel != nullptr ? *channel : open(peer, Deadline(roster_.settings.timeout));
  }

  /// Does `channel_to` with a deadline of the caller's.
  Channel& open(int peer, const Deadline& deadline);

  /// Opens a channel to each other rank of this host that answers within `longest_wait`. The Engine
  /// calls this before it attaches a device, and the Matcher calls it before it closes.
  void open_local_channels(Seconds longest_wait);

  /// The channels that exist so far. They live as long as the connector.
  std::span<const std::unique_ptr<Channel>> channels() const {
    return {channels_.data(), channel_count_.load()};
  }

  /// Calls `visit` with each queue that has work for the ProgressThread.
  template <class Visit>
  void for_background_queues(const Visit& visit) const {
    for (const auto& channel : channels()) {
      if (channel->outgoing.has_background_work()) visit(channel->outgoing);
      if (channel->incoming.has_background_work()) visit(channel->incoming);
    }
  }

  /// Says how a peer has left, or returns "" if it is still there. The peer must be on this host or
  /// have a channel. This opens no channel.
  std::string describe_absence(int peer) const;

  /// Fails all transfers with `reason`, tells the peers, and refuses new channels.
  void shut(CloseReason why, const std::string& reason);

 private:
  /// A channel that only this side has agreed to so far.
  struct PendingChannel {
    Handshake handshake;
    Segment segment;
    NetworkProxy* proxy = nullptr;  ///< This is null on one host.

    /// Returns the body of this side's frame.
    std::string body() const {
      return bytes_of(handshake) + (proxy != nullptr ? proxy->description().ucx_address : "");
    }
  };

  void request_channel(int peer, const Deadline& deadline);
  void serve();
  void answer(Client& client);
  PendingChannel prepare(int peer, bool with_ucx);
  NetworkProxy& proxy(bool with_ucx);
  std::unique_ptr<Channel> complete(int peer, const PendingChannel& pending, Frame& theirs,
                                    Descriptor& socket);
  TransferQueue::Ends ends(int peer, Doorbell peer_doorbell) const;
  void install(std::unique_ptr<Channel> channel);
  void attach_endpoint(Channel& channel, const PendingChannel& pending, const Frame& theirs);

  Roster roster_;
  const int rank_ = roster_.settings.rank;
  const bool prefers_ucx_;
  SharedMemory doorbell_memory_{sizeof(Doorbell::Words)};
  Doorbell doorbell_{doorbell_memory_.data()};
  std::vector<std::atomic<Channel*>> by_peer_;
  // This is sized once and filled in order, so that `channels()` needs no lock.
  std::vector<std::unique_ptr<Channel>> channels_;
  std::atomic<std::size_t> channel_count_{0};

  // Guards `connecting_`, and the writes to `shut_reason_` and to the tables of channels.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<bool> connecting_;  // For each peer, whether a request of ours is under way.
  std::string shut_reason_;
  std::atomic<bool> is_shut_{false};

  std::mutex proxy_mutex_;  // Guards the proxies, each of which starts when it is first needed.
  std::optional<NetworkProxy> tcp_proxy_;
  std::optional<NetworkProxy> ucx_proxy_;

  std::once_flag shutting_;
  Wakeup wakeup_;
  std::thread server_;
};

}  // namespace transduct::detail::comm
