#pragma once

#include <deque>
#include <functional>
#include <unordered_map>

#include "comm/channel/channel.hpp"
#include "comm/mailbox/packet.hpp"

namespace transduct::detail::comm {

/// A mailbox's traffic with one peer: it turns transfers into packets and back, and knows nothing
/// of how messages are matched. It never waits. The mailbox's lock guards it.
class Courier {
 public:
  /// Is given each whole message, with data that lasts only for the call, and each offer.
  using Announce = std::function<void(Courier&, const Packet&, std::byte* data)>;

  /// It drives the rings of `channel` in place of the channel's lanes.
  Courier(Channel& channel, Announce announce);

  int peer() const { return channel_.ends.peer; }
  /// Whether it has a transfer or a packet that needs `advance`.
  bool is_busy() const;
  /// Empty, or why nothing more can move. What had arrived by then has been announced.
  const std::string& ending() const { return ending_; }
  /// Whether the peer has gone without closing.
  bool has_lost_peer() const;

  void send(std::shared_ptr<Transfer> transfer);
  /// Gives a message that was announced to the receive that matches it.
  void deliver(const Packet& packet, std::byte* data, std::shared_ptr<Transfer> receive);

  /// Moves at most a ring's worth each way. Returns whether anything changed.
  bool advance();
  /// Fails all transfers with this peer, here and there.
  void break_off(Farewell farewell, const std::string& reason);

 private:
  struct Outgoing {
    Packet packet;
    std::shared_ptr<Transfer> send;  // Of a whole message.
  };
  /// Accepted messages, which move one after another.
  struct Flow {
    std::deque<std::shared_ptr<Transfer>> transfers;
    std::uint64_t offset = 0;  // In the first.
  };

  void write_packet();
  void read_packet();
  void take_answer(const Packet& answer);
  std::uint32_t next_chunk_bytes(const Flow& flow) const;
  void move_chunk(Flow& flow, std::byte* payload, std::uint32_t bytes);
  void end(const std::string& reason);
  void finish(Transfer& transfer, const std::string& problem = {}) const;

  Channel& channel_;
  Announce announce_;
  Ring outgoing_;
  Ring incoming_;
  std::string ending_;

  std::deque<Outgoing> unwritten_;  // They go before data.
  std::unordered_map<std::uint32_t, std::shared_ptr<Transfer>> offered_;
  std::uint32_t offers_ = 0;
  Flow sending_;
  Flow receiving_;

  std::uint64_t credit_ = most_credit;       // Ours, for sending.
  std::uint64_t peer_credit_ = most_credit;  // At least what the peer has.
  std::uint64_t owed_credit_ = 0;
};

/// Ends a mailbox's transfer, with a failure unless `problem` is empty, and wakes its waiters.
void finish_letter(Transfer& transfer, const std::string& problem, const Bell& own_bell);

}  // namespace transduct::detail::comm
