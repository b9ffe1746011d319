#pragma once

#include <poll.h>

#include <list>
#include <string>
#include <vector>

#include "comm/rendezvous/frame.hpp"

namespace transduct::detail::comm {

/// A connection and its first frame.
struct Visitor {
  Descriptor socket;
  Frame frame;
};

/// Listening sockets that let in only this user's processes or, over TCP, holders of the token.
/// Reads never block, so a connection that sends nothing does not delay the others.
class Doorway {
 public:
  explicit Doorway(std::string token) : token_(std::move(token)) {}

  /// Returns the address with its port filled in. An Error starts with `what`.
  Address listen(const Address& address, const std::string& what) {
    return Address::of(listeners_.emplace_back(listen_at(address, what)));
  }

  void close() {
    listeners_.clear();
    waiting_.clear();
  }

  /// Sleeps until something happens here or to `others`, whose `revents` it fills in, and returns
  /// the visitors that it has admitted.
  std::list<Visitor> admit(std::vector<pollfd>& others, int milliseconds) {
    const std::size_t count = others.size();
    for (const Descriptor& listener : listeners_) others.push_back({listener.get(), POLLIN, 0});
    for (const Visitor& visitor : waiting_) others.push_back({visitor.socket.get(), POLLIN, 0});
    poll(others.data(), others.size(), milliseconds);
    others.resize(count);

    for (const Descriptor& listener : listeners_) {
      if (Descriptor socket = accept_from(listener)) waiting_.push_back({std::move(socket), {}});
    }
    std::list<Visitor> admitted;
    waiting_.remove_if([&](Visitor& visitor) {
      const Frame::State state = visitor.frame.read(visitor.socket, longest_request);
      if (state != Frame::State::whole) return state == Frame::State::failed;
      if (is_foreign(visitor.socket)) {
        send_refusal(visitor.socket, "it belongs to another user");
      } else if (!visitor.frame.has_token(token_)) {
        send_refusal(visitor.socket, "the tokens differ");
      } else {
        admitted.push_back(std::move(visitor));
      }
      return true;
    });
    while (waiting_.size() > most_waiting) waiting_.pop_front();
    return admitted;
  }

 private:
  static constexpr std::size_t longest_request = std::size_t{32} << 10;
  static constexpr std::size_t most_waiting = 256;

  std::string token_;
  std::vector<Descriptor> listeners_;
  std::list<Visitor> waiting_;
};

}  // namespace transduct::detail::comm
