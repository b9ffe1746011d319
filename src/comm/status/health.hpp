#pragma once

#include <sys/socket.h>

#include <atomic>
#include <mutex>
#include <string>

#include "comm/system/doorbell_bits.hpp"
#include "comm/system/os.hpp"

namespace transduct::detail::comm {

/// Why a rank left a channel. The peer is told this one byte.
enum class CloseReason : std::uint8_t {
  none,
  closed,
  aborted,
  failed,
  died,
  unreachable,
  timed_out,
  interrupted
};

/// What carries a channel's chunks.
enum class Medium : std::uint8_t { shared_memory, tcp, ucx };

/// Whether a channel still works. A channel can end in two ways:
///
/// - This rank *breaks it off*, after which nothing moves.
/// - The peer *departs*, after which what the peer had sent can still be received.
///
/// Each side learns of the other's end from the channel's socket. A socket that closes without a
/// CloseReason means that the peer has died. Who notes the departure depends on the Medium:
///
/// - Shared memory: the socket carries only the reason, and the Connector reads it.
/// - TCP: the socket carries the data too, so the proxy writes and reads the reason after the data.
/// - UCX: the Connector reads the reason, but the data has another connection, and the ends of the
///   two may be seen in either order. So the proxy notes the departure, once it has seen both.
class Health {
 public:
  /// Between hosts, `peer_doorbell` is the proxy's.
  Health(int peer, Descriptor socket, Doorbell own_doorbell, Doorbell peer_doorbell, Medium medium)
      : medium_(medium),
        peer_(peer),
        socket_(std::move(socket)),
        own_doorbell_(own_doorbell),
        peer_doorbell_(peer_doorbell) {}

  const Descriptor& socket() const { return socket_; }

  /// Whether this rank has broken the channel off.
  bool is_broken() const { return broken_.load(); }
  /// These two say why the channel was broken off. Call them only once `is_broken()`.
  const std::string& reason() const { return reason_; }
  CloseReason why_broken() const { return why_broken_; }

  /// Breaks the channel off for good, and tells the peer `why`. Only the first call counts.
  void break_off(CloseReason why, const std::string& reason) {
    std::call_once(breaking_, [&] {
      reason_ = reason;
      why_broken_ = why;
      broken_.store(true);
      if (medium_ == Medium::tcp) {
        peer_doorbell_.ring(Doorbell::everything);
      } else if (socket_) {
        send(socket_.get(), &why, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
      }
      wake();
    });
  }

  /// Returns why the peer has left, or `none` while it is there.
  CloseReason departure() const { return departure_.load(); }

  /// Returns what the socket has said of the peer's end so far.
  CloseReason heard() const { return heard_.load(); }

  /// Whether somebody must call `read_close_reason` when the socket becomes readable.
  bool awaits_close_reason() const {
    return medium_ != Medium::tcp && heard() == CloseReason::none;
  }

  /// Notes the peer's end, if the socket shows one. This does not block.
  void read_close_reason() {
    const std::lock_guard held(hearing_);
    if (heard() != CloseReason::none) return;
    CloseReason why = CloseReason::none;
    if (recv(socket_.get(), &why, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN) return;
    heard_ = why == CloseReason::none ? CloseReason::died : why;
    // Unless the peer has closed in order, its last chunks and acks may still be on their way.
    if (medium_ == Medium::shared_memory || heard() == CloseReason::closed) note_departure(heard());
  }

  /// Notes that no more data will come from the peer. Only the first call counts.
  void note_departure(CloseReason why) {
    CloseReason none = CloseReason::none;
    departure_.compare_exchange_strong(none, why);
    wake();
  }

  std::string describe_departure() const {
    const std::string peer = "rank " + std::to_string(peer_);
    switch (departure()) {
      case CloseReason::closed:
        return peer + " has closed its communicator";
      case CloseReason::aborted:
        return peer + " has aborted";
      case CloseReason::failed:
        return peer + " has given up this channel after an error";
      case CloseReason::timed_out:
        return peer + " has given up this channel after a timeout";
      case CloseReason::interrupted:
        return peer + " has given up this channel after an interruption";
      case CloseReason::unreachable:
        return peer + " has died or can't be reached";
      default:
        return peer + " has died";
    }
  }

 private:
  void wake() const {
    own_doorbell_.ring(doorbell_bits::of_queue(peer_, true) |
                       doorbell_bits::of_queue(peer_, false));
  }

  Medium medium_;
  int peer_;
  Descriptor socket_;
  Doorbell own_doorbell_;
  Doorbell peer_doorbell_;
  std::atomic<bool> broken_{false};
  std::atomic<CloseReason> departure_{CloseReason::none};
  std::atomic<CloseReason> heard_{CloseReason::none};
  std::once_flag breaking_;
  std::mutex hearing_;  // This is held from reading the peer's reason until that reason is noted.
  std::string reason_;
  CloseReason why_broken_ = CloseReason::none;
};

}  // namespace transduct::detail::comm
