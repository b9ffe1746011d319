#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "comm/channel/channel.hpp"
#include "comm/matching/match_queue.hpp"
#include "comm/matching/packet.hpp"

namespace transduct::detail::comm {

/// What has found no match yet, from all peers.
struct Unmatched {
  /// A whole message, or an offer.
  struct Unexpected {
    Packet packet;
    std::vector<std::byte> data;
  };

  MatchQueue<Unexpected> unexpected;
  MatchQueue<std::shared_ptr<Transfer>> posted;
};

/// A matcher's traffic with one peer: it turns transfers into packets and back. It never waits. The
/// matcher's lock guards it.
class PeerLink {
 public:
  /// It drives the rings of `channel` in place of the channel's queues. A message that arrives goes
  /// to a posted receive of `unmatched`, or else joins its unexpected messages.
  PeerLink(Channel& channel, Unmatched& unmatched);

  int peer() const { return channel_.ends.peer; }
  /// Whether it has a transfer or a packet that needs `advance`.
  bool is_busy() const;
  /// Empty, or why nothing more can move. What had arrived by then can be received.
  const std::string& ending() const { return ending_; }
  /// Whether the peer has gone without closing.
  bool has_lost_peer() const;

  void send(std::shared_ptr<Transfer> transfer);
  /// Gives a whole message or an offer to the receive that matches it.
  void deliver(const Packet& packet, std::byte* data, std::shared_ptr<Transfer> receive);

  /// Moves at most a ring's worth each way. Returns whether anything changed.
  bool advance();
  /// Fails all transfers with this peer, here and there.
  void break_off(CloseReason why, const std::string& reason);

 private:
  struct Outgoing {
    Packet packet;
    std::shared_ptr<Transfer> send;  // Of a whole message.
    std::uint64_t offset = 0;        // How much of it has been written.
  };
  /// Accepted messages, which move one after another.
  struct DataQueue {
    std::deque<std::shared_ptr<Transfer>> transfers;
    std::uint64_t offset = 0;  // In the first.
  };

  /// A whole message of several chunks, while it arrives.
  struct Arrival {
    Packet packet;  // Its `bytes` are those of all the chunks.
    std::shared_ptr<Transfer> receive;
    std::vector<std::byte> data;  // In place of a receive.
    std::uint64_t offset = 0;
  };

  void write_packet();
  void take_eager(Packet packet, std::byte* payload);
  void take_chunk(std::byte* payload, std::uint32_t bytes);
  std::shared_ptr<Transfer> match(const Packet& packet);
  void announce(const Packet& packet, std::byte* data);
  void conclude(const Packet& packet, Transfer& receive);
  std::uint32_t chunk_of(std::uint64_t bytes_left) const;
  void read_packet();
  void take_reply(const Packet& reply);
  std::uint32_t next_chunk_bytes(const DataQueue& accepted) const;
  void move_chunk(DataQueue& accepted, std::byte* payload, std::uint32_t bytes);
  void end(const std::string& reason);
  void finish(Transfer& transfer, const std::string& problem = {}) const;

  Channel& channel_;
  Unmatched& unmatched_;
  Ring outgoing_;
  Ring incoming_;
  std::string ending_;

  std::deque<Outgoing> unwritten_;  // They go before data.
  std::unordered_map<std::uint32_t, std::shared_ptr<Transfer>> requested_;
  std::uint32_t next_number_ = 0;
  DataQueue sending_;
  DataQueue receiving_;
  std::optional<Arrival> arriving_;

  std::uint64_t credit_ = most_credit;       // Ours, for sending.
  std::uint64_t peer_credit_ = most_credit;  // At least what the peer has.
  std::uint64_t owed_credit_ = 0;
};

/// Ends a matcher's transfer, with a failure unless `problem` is empty, and wakes its waiters.
void finish_transfer(Transfer& transfer, const std::string& problem, const Doorbell& own_doorbell);

}  // namespace transduct::detail::comm
