// Stream sockets, local or TCP. All are non-blocking.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>

#include "runtime/os/deadline.hpp"
#include "runtime/os/descriptor.hpp"

namespace transduct::detail::os {

struct Address {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  /// A name in the abstract namespace, which vanishes with its listener and is no file.
  static Address local(std::uint64_t key);
  /// Looks `host` up, and prefers IPv4.
  static Address tcp(const std::string& host, int port);
  /// This end of a socket.
  static Address of(const Descriptor& socket);
  /// The first IP address of the network interface with this name, if there is one.
  static std::optional<Address> of_interface(const std::string& name);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  bool is_local() const { return storage.ss_family == AF_UNIX; }
  /// These two return a TCP address's IP address, in numbers, and its port.
  std::string host() const;
  int port() const;
  /// Whether this machine has that IP address.
  bool is_ours() const;
  /// Whether the IP address leads every host to itself.
  bool is_loopback() const;
  /// The same port on all of this machine's addresses of that IP version.
  Address on_every_interface() const;
};

/// Whether `host` is a name, such as this machine's own, that may mean other things on other hosts.
/// A number or "localhost" is not.
bool is_machine_name(const std::string& host);

/// Throws an Error that starts with `what` if the address is taken or not ours.
Descriptor listen_at(const Address& address, const std::string& what);

/// A waiting connection, or none.
Descriptor accept_from(const Descriptor& listener);

/// None if nobody listens there, or if the deadline passes.
Descriptor connect_to(const Address& address, const Deadline& deadline);

/// Whether a local socket leads to a process of another user.
bool is_foreign(const Descriptor& socket);

/// Waits for `poll` events. False if the deadline passes first.
bool wait_for(const Descriptor& socket, short events, const Deadline& deadline);

}  // namespace transduct::detail::os
