#include "runtime/os/socket.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <memory>
#include <vector>

#include "runtime/errors/fail.hpp"

namespace transduct::detail::os {
namespace {

constexpr int flags = SOCK_CLOEXEC | SOCK_NONBLOCK;
/// The pause before connecting again to a listener whose backlog is full.
constexpr int backlog_pause_ms = 5;

Descriptor socket_for(const Address& address) {
  Descriptor made(checked(socket(address.storage.ss_family, SOCK_STREAM | flags, 0), "socket"));
  if (!address.is_local()) {
    const int on = 1;
    checked(setsockopt(made.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), "setsockopt");
    checked(setsockopt(made.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "setsockopt");
  }
  return made;
}

/// TCP connects a socket to itself if nobody listens and the kernel picks the target as our port.
bool is_looped(const Descriptor& socket, const Address& target) {
  const Address own = Address::of(socket);
  return own.port() == target.port() && own.host() == target.host();
}

/// Returns each IP address of this machine, with the name of its network interface.
std::vector<std::pair<std::string, Address>> interfaces() {
  ifaddrs* first = nullptr;
  checked(getifaddrs(&first), "getifaddrs");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<std::pair<std::string, Address>> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if (family != AF_INET && family != AF_INET6) continue;
    Address address;
    address.length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    std::memcpy(&address.storage, entry->ifa_addr, address.length);
    found.emplace_back(entry->ifa_name, address);
  }
  return found;
}

}  // namespace

Address Address::local(std::uint64_t key) {
  const std::string name = '\0' + ("transduct-" + std::to_string(key));
  Address address;
  address.storage.ss_family = AF_UNIX;
  name.copy(reinterpret_cast<sockaddr_un*>(&address.storage)->sun_path, name.size());
  address.length = offsetof(sockaddr_un, sun_path) + name.size();
  return address;
}

Address Address::tcp(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV;
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  if (status != 0) {
    // A resolver that can't open its files says that the name is unknown.
    fail(ErrorCode::runtime, "host '", host,
         "': ", placeholder() ? gai_strerror(status) : out_of_descriptors());
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  const addrinfo* chosen = found;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = found;
  Address address;
  address.length = chosen->ai_addrlen;
  std::memcpy(&address.storage, chosen->ai_addr, address.length);
  return address;
}

Address Address::of(const Descriptor& socket) {
  Address address;
  checked(getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address.storage), &address.length),
          "getsockname");
  return address;
}

std::optional<Address> Address::of_interface(const std::string& name) {
  for (const auto& [interface, address] : interfaces()) {
    if (interface == name) return address;
  }
  return {};
}

std::string Address::host() const {
  char text[NI_MAXHOST] = "";
  getnameinfo(get(), length, text, sizeof text, nullptr, 0, NI_NUMERICHOST);
  return text;
}

int Address::port() const {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  sockaddr_in start{};
  std::memcpy(&start, &storage, sizeof start);
  return ntohs(start.sin_port);
}

bool Address::is_ours() const {
  const Address any_port = tcp(host(), 0);
  return bind(socket_for(any_port).get(), any_port.get(), any_port.length) == 0;
}

bool Address::is_loopback() const { return host().starts_with("127.") || host() == "::1"; }

Address Address::on_every_interface() const {
  return tcp(storage.ss_family == AF_INET ? "0.0.0.0" : "::", port());
}

bool is_machine_name(const std::string& host) {
  in_addr parsed{};
  const bool is_number = inet_aton(host.c_str(), &parsed) != 0 || host.find(':') != host.npos;
  return !is_number && strcasestr(host.c_str(), "localhost") == nullptr &&
         strcasestr(host.c_str(), "loopback") == nullptr;
}

Descriptor listen_at(const Address& address, const std::string& what) {
  Descriptor listener = socket_for(address);
  checked(bind(listener.get(), address.get(), address.length), what.c_str());
  checked(listen(listener.get(), SOMAXCONN), what.c_str());
  return listener;
}

Descriptor accept_from(const Descriptor& listener) {
  const int accepted = accept4(listener.get(), nullptr, nullptr, flags);
  if (accepted < 0 && (errno == EAGAIN || errno == ECONNABORTED || errno == EINTR)) return {};
  return Descriptor(checked(accepted, "accept"));
}

Descriptor connect_to(const Address& address, const Deadline& deadline) {
  Descriptor made = socket_for(address);
  while (connect(made.get(), address.get(), address.length) != 0) {
    if (errno == EINPROGRESS) {
      if (!wait_for(made, POLLOUT, deadline)) return {};
      int error = 0;
      socklen_t length = sizeof error;
      checked(getsockopt(made.get(), SOL_SOCKET, SO_ERROR, &error, &length), "getsockopt");
      if (error != 0) return {};
      break;
    }
    if (errno != EAGAIN || deadline.passed()) return {};
    poll(nullptr, 0, std::min(deadline.next_sleep(), backlog_pause_ms));
  }
  if (!address.is_local() && is_looped(made, address)) return {};
  return made;
}

bool is_foreign(const Descriptor& socket) {
  if (!Address::of(socket).is_local()) return false;
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0 ||
         peer.uid != geteuid();
}

bool wait_for(const Descriptor& socket, short events, const Deadline& deadline) {
  pollfd watched{socket.get(), events, 0};
  while (poll(&watched, 1, deadline.next_sleep()) <= 0) {
    if (deadline.passed()) return false;
  }
  return true;
}

}  // namespace transduct::detail::os
