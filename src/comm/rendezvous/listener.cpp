#include "comm/rendezvous/listener.hpp"

#include <algorithm>

#include "transduct/error.hpp"

namespace transduct::detail::comm {
namespace {

constexpr std::size_t longest_request = std::size_t{32} << 10;
constexpr std::size_t most_waiting = 256;
/// How soon to look again for a free descriptor.
constexpr int descriptor_retry_ms = 10;

}  // namespace

void Listener::close() {
  sockets_.clear();
  waiting_.clear();
  spare_ = {};
}

std::list<Client> Listener::admit(std::vector<pollfd>& others, int milliseconds) {
  if (!spare_) spare_ = os::placeholder();
  const std::size_t count = others.size();
  if (spare_) {
    for (const Descriptor& listening_socket : sockets_)
      others.push_back({listening_socket.get(), POLLIN, 0});
  } else if (milliseconds < 0 || milliseconds > descriptor_retry_ms) {
    milliseconds = descriptor_retry_ms;
  }
  const std::size_t watched_listeners = others.size() - count;
  for (const Client& client : waiting_) others.push_back({client.socket.get(), POLLIN, 0});
  poll(others.data(), others.size(), milliseconds);
  const auto events = others.begin() + static_cast<std::ptrdiff_t>(count);
  const std::vector<pollfd> listening(events,
                                      events + static_cast<std::ptrdiff_t>(watched_listeners));
  others.resize(count);

  for (std::size_t i = 0; i < listening.size(); ++i) {
    if (listening[i].revents != 0 && spare_) accept(sockets_[i]);
  }
  std::list<Client> admitted;
  waiting_.remove_if([&](Client& client) {
    const Frame::State state = client.frame.read(client.socket, longest_request);
    if (state != Frame::State::whole) return state == Frame::State::failed;
    if (may_enter(client)) admitted.push_back(std::move(client));
    return true;
  });
  while (waiting_.size() > most_waiting) waiting_.pop_front();
  return admitted;
}

void Listener::accept(const Descriptor& listening_socket) {
  Client client;
  client.frame.lacked_descriptors = !os::placeholder();
  if (client.frame.lacked_descriptors) spare_ = {};
  client.socket = accept_from(listening_socket);
  if (client.socket) waiting_.push_back(std::move(client));
}

bool Listener::may_enter(const Client& client) {
  if (is_foreign(client.socket)) {
    send_refusal(client.socket, "it belongs to another user");
    return false;
  }
  if (!client.frame.has_token(token_)) {
    has_met_other_token_ = true;
    send_refusal(client.socket, tokens_differ);
    return false;
  }
  if (client.frame.lacked_descriptors) {
    has_lacked_descriptors_ = true;
    send_refusal(client.socket, os::out_of_descriptors());
    return false;
  }
  return true;
}

void Listener::refuse_all(const std::string& reason) {
  spare_ = {};
  for (const Client& client : waiting_) send_refusal(client.socket, reason);
  waiting_.clear();
  try {
    for (const Descriptor& listening_socket : sockets_) {
      for (int turned = 0; turned < SOMAXCONN; ++turned) {
        const Descriptor socket = accept_from(listening_socket);
        if (!socket) break;
        send_refusal(socket, reason);
      }
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the rest find their connection lost.
  }
}

}  // namespace transduct::detail::comm
