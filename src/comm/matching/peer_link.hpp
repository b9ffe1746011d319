#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "comm/channel/channel.hpp"
#include "comm/matching/match_queue.hpp"
#include "comm/matching/packet.hpp"

namespace transduct::detail::comm {

/// The messages and receives that have found no match yet. All the links of a Matcher share them.
struct Unmatched {
  /// An eager message with its data, or a request to send, that came before its receive.
  struct Unexpected {
    Packet packet;
    std::vector<std::byte> data;
  };

  MatchQueue<Unexpected> unexpected;
  MatchQueue<std::shared_ptr<Transfer>> posted;
};

/// Runs the protocol of packet.hpp with one peer: it turns a Matcher's transfers into packets, and
/// packets into finished transfers. It never waits. The matcher's lock guards it.
///
/// A send ends only when its message would outlive this process. On one host that is when its last
/// packet is in the ring. Between hosts it is when the peer's proxy has acknowledged that packet.
class PeerLink {
 public:
  /// The link reads and writes the rings of `channel` itself, and leaves the channel's
  /// TransferQueues unused. A message that arrives goes to a posted receive of `unmatched`, or else
  /// joins the unexpected messages there.
  PeerLink(Channel& channel, Unmatched& unmatched);

  int peer() const { return channel_.ends.peer; }
  /// Whether the link has a transfer or a packet that needs `advance`.
  bool is_busy() const;
  /// Says why nothing more can move, or is empty while the link works. Eager messages that had
  /// arrived by then can still be received.
  const std::string& ending() const { return ending_; }
  /// Whether the link has ended in any other way than by the peer's closing in order. That includes
  /// a link that this rank has broken off.
  bool has_lost_peer() const;

  /// Whether a send is in the ring, and waits for its ack.
  bool awaits_ack() const { return !unacknowledged_.empty(); }
  /// Whether a message has arrived whole since the last call. Its sender may be waiting for an ack.
  bool take_arrival() { return std::exchange(has_arrival_, false); }

  void send(std::shared_ptr<Transfer> transfer);
  /// Gives an eager message or a request to send to the receive that matches it.
  void deliver(const Packet& packet, std::byte* data, std::shared_ptr<Transfer> receive);

  /// Moves at most one ring's worth of packets each way. Returns whether anything changed.
  bool advance();
  /// Fails all transfers with this peer, on both sides.
  void break_off(CloseReason why, const std::string& reason);

 private:
  /// A packet that waits for room in the ring.
  struct Outgoing {
    Packet packet;
    std::shared_ptr<Transfer> send;  // This is null unless the packet is an eager message.
    std::uint64_t offset = 0;        // How many bytes of that message have been written.
  };
  /// The messages that are clear to send. Their data moves one message after another.
  struct DataQueue {
    std::deque<std::shared_ptr<Transfer>> transfers;
    std::uint64_t offset = 0;  // How many bytes of the first message have moved.
  };

  /// An eager message of several chunks, while it arrives.
  struct Arrival {
    Packet packet;  // Its `bytes` are those of all the chunks.
    std::shared_ptr<Transfer> receive;
    std::vector<std::byte> data;  // This holds the chunks if there is no receive.
    std::uint64_t offset = 0;
  };

  /// A send to another host, all of whose packets are in the ring.
  struct Unacknowledged {
    std::shared_ptr<Transfer> send;
    std::uint64_t packets;  // The send ends when this many of the ring's packets have arrived.
  };

  void write_packet();
  void copy_piece(const Message& message, std::uint64_t offset, std::size_t bytes, std::byte* slot);
  bool finish_acknowledged(std::uint64_t packets);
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
  DirectPayloads* const direct_;  // This is null if every chunk is staged.
  Ring outgoing_;
  Ring incoming_;
  std::string ending_;

  std::deque<Outgoing> unwritten_;  // These packets are written before any data packet.
  /// The sends that wait for the reply to their request, by the request's number.
  std::unordered_map<std::uint32_t, std::shared_ptr<Transfer>> requested_;
  std::uint32_t next_number_ = 0;
  DataQueue sending_;
  DataQueue receiving_;
  std::optional<Arrival> arriving_;
  std::deque<Unacknowledged> unacknowledged_;
  bool has_arrival_ = false;

  std::uint64_t credit_ = most_credit;  // What this rank may still send eagerly.
  // An upper bound on the peer's credit, for checking its packets.
  std::uint64_t peer_credit_ = most_credit;
  /// Credit that has yet to be sent back to the peer.
  std::uint64_t owed_credit_ = 0;
};

/// Ends a matcher's transfer, with a failure unless `problem` is empty, and wakes its waiters.
void finish_transfer(Transfer& transfer, const std::string& problem, const Doorbell& own_doorbell);

}  // namespace transduct::detail::comm
