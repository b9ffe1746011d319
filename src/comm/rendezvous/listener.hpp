#pragma once

#include <poll.h>

#include <list>
#include <string>
#include <vector>

#include "comm/rendezvous/frame.hpp"

namespace transduct::detail::comm {

inline constexpr std::string_view tokens_differ =
    "the tokens differ: give every rank the same `token` or TRANSDUCT_TOKEN";

/// An accepted connection, and the first frame that it has sent.
struct Client {
  Descriptor socket;
  Frame frame;
};

/// Listening sockets that admit only this user's processes or, over TCP, holders of the token.
/// Reads never block, so a client that sends nothing does not delay the others.
class Listener {
 public:
  explicit Listener(std::string token) : token_(std::move(token)) {}

  /// Starts to listen at one more address, and returns that address with its port filled in. The
  /// message of an error starts with `what`.
  Address listen(const Address& address, const std::string& what) {
    return Address::of(sockets_.emplace_back(listen_at(address, what)));
  }

  void close();

  /// Polls the listener's sockets together with `others`, whose `revents` it fills in, for at most
  /// `milliseconds`, or without limit if that is -1. Returns the clients whose first frame has
  /// arrived and passed the checks.
  std::list<Client> admit(std::vector<pollfd>& others, int milliseconds);

  /// Sends `reason` as a refusal to every client that has connected and has not been admitted.
  void refuse_all(const std::string& reason);

  /// Whether a client has been refused for its token.
  bool has_met_other_token() const { return has_met_other_token_; }
  /// Whether a client has been refused because this process could open no more files.
  bool has_lacked_descriptors() const { return has_lacked_descriptors_; }

 private:
  void accept(const Descriptor& listening_socket);
  /// Whether a client, whose frame is complete, may be admitted. If not, the client is told why.
  bool may_enter(const Client& client);

  std::string token_;
  std::vector<Descriptor> sockets_;
  /// The clients whose first frame is not complete yet.
  std::list<Client> waiting_;
  /// This descriptor is closed when no other is left, so that a client can be accepted and told so.
  Descriptor spare_ = os::placeholder();
  bool has_met_other_token_ = false;
  bool has_lacked_descriptors_ = false;
};

}  // namespace transduct::detail::comm
