// The default transport between hosts. Each channel's chunks travel over the TCP socket by which
// the channel was opened; record.hpp has the format.
#include "comm/network/transport.hpp"

#include <linux/sockios.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <list>

#include "comm/tcp/reader.hpp"
#include "comm/tcp/writer.hpp"

namespace transduct::detail::comm {
namespace {

/// Whether a rank that gives this reason has given up one channel, and is itself still there.
bool is_still_there(CloseReason why) {
  return why == CloseReason::failed || why == CloseReason::timed_out ||
         why == CloseReason::interrupted;
}

/// The network side of one channel. Any error breaks the channel off.
class TcpEndpoint {
 public:
  /// Until the peer's stream ends, `epoll` reports this endpoint whenever it can read.
  TcpEndpoint(Channel& channel, const Descriptor& epoll)
      : health_(channel.health), epoll_(epoll), rings_(channel), writer_(channel, rings_) {
    try {
      epoll_event event{.events = EPOLLIN, .data = {.ptr = this}};
      checked(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, socket(), &event), "epoll_ctl");
    } catch (const Error& error) {
      health_.break_off(CloseReason::failed, error.what());
    }
  }

  int socket() const { return health_.socket().get(); }
  bool is_blocked() const { return writer_.is_blocked(); }

  /// Returns whether anything was written.
  bool write(bool flush_acks) {
    try {
      return writer_.write(flush_acks);
    } catch (const Error& error) {
      health_.break_off(CloseReason::failed, error.what());
      writer_.end();
      return true;
    }
  }

  void read() {
    try {
      reader_.read();
    } catch (const Error& error) {
      stop_reading();
      return health_.break_off(CloseReason::failed, error.what());
    }
    if (!reader_.has_ended()) return;
    stop_reading();
    // A rank that is closing waits for the other to end its stream, which then has no last record
    // but does not mean a death. A peer that is still there would take it for one.
    const CloseReason why = why_peer_left();
    const bool is_closing = health_.is_broken() && !is_still_there(health_.why_broken());
    if (!is_closing || why != CloseReason::died) health_.note_departure(why);
    if (!is_still_there(why)) writer_.end();
  }

  /// Whether the socket can be closed with no loss. Linux drops what the peer's host has not yet
  /// acknowledged, if data arrives at a closed socket.
  bool has_finished() const {
    if (reader_.has_ended()) return true;
    int unacknowledged = 0;
    return writer_.has_ended() &&
           (ioctl(socket(), SIOCOUTQ, &unacknowledged) != 0 || unacknowledged == 0);
  }

  void close() { writer_.end(); }

 private:
  void stop_reading() { epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket(), nullptr); }

  CloseReason why_peer_left() const {
    if (reader_.why_peer_left() != CloseReason::none) return reader_.why_peer_left();
    // Only a host that is still there closes or resets a connection.
    const int error = writer_.error() != 0 ? writer_.error() : reader_.error();
    const bool is_host_there = error == 0 || error == ECONNRESET || error == EPIPE;
    return is_host_there ? CloseReason::died : CloseReason::unreachable;
  }

  Health& health_;
  const Descriptor& epoll_;
  FarEnds rings_;
  RecordWriter writer_;
  RecordReader reader_{health_.socket(), rings_};
};

class TcpTransport final : public NetworkTransport {
 public:
  Description describe() const override { return {true, "", ""}; }

  void attach(Channel& channel, UcxRoute) override { endpoints_.emplace_back(channel, epoll_); }

  bool advance(bool flush_acks) override {
    // Writing comes first, so that a send does not wait for the poll.
    bool moved = false;
    for (TcpEndpoint& endpoint : endpoints_) moved |= endpoint.write(flush_acks);
    epoll_event events[most_events];
    const int ready = epoll_wait(epoll_.get(), events, most_events, /*timeout=*/0);
    for (int i = 0; i < ready; ++i) {
      TcpEndpoint& endpoint = *static_cast<TcpEndpoint*>(events[i].data.ptr);
      endpoint.read();
      endpoint.write(flush_acks);
    }
    return moved || ready > 0;
  }

  bool prepare_to_sleep(std::vector<pollfd>& watched) override {
    watched.push_back({epoll_.get(), POLLIN, 0});
    for (const TcpEndpoint& endpoint : endpoints_) {
      if (endpoint.is_blocked()) watched.push_back({endpoint.socket(), POLLOUT, 0});
    }
    return true;
  }

  /// Every channel has been broken off by now, so each endpoint is writing its last records.
  void close(const Deadline& deadline) override {
    constexpr int poll_ms = 1;  // No event tells that the peer's host has acknowledged.
    while (!std::ranges::all_of(endpoints_, &TcpEndpoint::has_finished) && !deadline.passed()) {
      if (advance(/*flush_acks=*/true)) continue;
      std::vector<pollfd> watched;
      prepare_to_sleep(watched);
      poll(watched.data(), watched.size(), poll_ms);
    }
    for (TcpEndpoint& endpoint : endpoints_) endpoint.close();
  }

 private:
  /// If more sockets are ready, epoll reports them in turn.
  static constexpr int most_events = 64;

  const Descriptor epoll_{checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")};
  std::list<TcpEndpoint> endpoints_;
};

}  // namespace

std::unique_ptr<NetworkTransport> make_tcp_transport() { return std::make_unique<TcpTransport>(); }

}  // namespace transduct::detail::comm
