#pragma once

#include <poll.h>

#include <list>
#include <string>
#include <vector>

#include "comm/rendezvous/frame.hpp"

namespace transduct::detail::comm {

inline constexpr std::string_view tokens_differ =
    "the tokens differ: give every rank the same `token` or TRANSDUCT_TOKEN";

/// A connection and its first frame.
struct Client {
  Descriptor socket;
  Frame frame;
};

/// Listening sockets that let in only this user's processes or, over TCP, holders of the token.
/// Reads never block, so a connection that sends nothing does not delay the others.
class Listener {
 public:
  explicit Listener(std::string token) : token_(std::move(token)) {}

  /// Returns the address with its port filled in. An Error starts with `what`.
  Address listen(const Address& address, const std::string& what) {
    return Address::of(sockets_.emplace_back(listen_at(address, what)));
  }

  void close();

  /// Sleeps until something happens here or to `others`, whose `revents` it fills in, and returns
  /// the clients that it has admitted.
  std::list<Client> admit(std::vector<pollfd>& others, int milliseconds);

  /// Tells those who are calling, and have not been admitted, why they never will be.
  void refuse_all(const std::string& reason);

  /// Whether a caller has been refused for its token.
  bool has_met_other_token() const { return has_met_other_token_; }
  /// Whether a caller has been refused because this process could open no more files.
  bool has_lacked_descriptors() const { return has_lacked_descriptors_; }

 private:
  void accept(const Descriptor& listening_socket);
  /// Whether a client, whose frame is whole, may come in. If not, it is told why.
  bool may_enter(const Client& client);

  std::string token_;
  std::vector<Descriptor> sockets_;
  std::list<Client> waiting_;
  /// Given up when no other descriptor is left, so that a caller can be accepted and told so.
  Descriptor spare_ = os::placeholder();
  bool has_met_other_token_ = false;
  bool has_lacked_descriptors_ = false;
};

}  // namespace transduct::detail::comm
