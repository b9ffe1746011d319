#include "comm/rendezvous/doorway.hpp"

#include <algorithm>

#include "transduct/error.hpp"

namespace transduct::detail::comm {
namespace {

constexpr std::size_t longest_request = std::size_t{32} << 10;
constexpr std::size_t most_waiting = 256;
/// How soon to look again for a free descriptor.
constexpr int descriptor_retry_ms = 10;

}  // namespace

void Doorway::close() {
  listeners_.clear();
  waiting_.clear();
  spare_ = {};
}

std::list<Visitor> Doorway::admit(std::vector<pollfd>& others, int milliseconds) {
  if (!spare_) spare_ = os::placeholder();
  const std::size_t count = others.size();
  if (spare_) {
    for (const Descriptor& listener : listeners_) others.push_back({listener.get(), POLLIN, 0});
  } else if (milliseconds < 0 || milliseconds > descriptor_retry_ms) {
    milliseconds = descriptor_retry_ms;
  }
  const std::size_t watched_listeners = others.size() - count;
  for (const Visitor& visitor : waiting_) others.push_back({visitor.socket.get(), POLLIN, 0});
  poll(others.data(), others.size(), milliseconds);
  const auto events = others.begin() + static_cast<std::ptrdiff_t>(count);
  const std::vector<pollfd> listening(events,
                                      events + static_cast<std::ptrdiff_t>(watched_listeners));
  others.resize(count);

  for (std::size_t i = 0; i < listening.size(); ++i) {
    if (listening[i].revents != 0 && spare_) accept(listeners_[i]);
  }
  std::list<Visitor> admitted;
  waiting_.remove_if([&](Visitor& visitor) {
    const Frame::State state = visitor.frame.read(visitor.socket, longest_request);
    if (state != Frame::State::whole) return state == Frame::State::failed;
    if (lets_in(visitor)) admitted.push_back(std::move(visitor));
    return true;
  });
  while (waiting_.size() > most_waiting) waiting_.pop_front();
  return admitted;
}

void Doorway::accept(const Descriptor& listener) {
  Visitor visitor;
  visitor.frame.lacked_descriptors = !os::placeholder();
  if (visitor.frame.lacked_descriptors) spare_ = {};
  visitor.socket = accept_from(listener);
  if (visitor.socket) waiting_.push_back(std::move(visitor));
}

bool Doorway::lets_in(const Visitor& visitor) {
  if (is_foreign(visitor.socket)) {
    send_refusal(visitor.socket, "it belongs to another user");
    return false;
  }
  if (!visitor.frame.has_token(token_)) {
    has_met_other_token_ = true;
    send_refusal(visitor.socket, tokens_differ);
    return false;
  }
  if (visitor.frame.lacked_descriptors) {
    has_lacked_descriptors_ = true;
    send_refusal(visitor.socket, os::out_of_descriptors());
    return false;
  }
  return true;
}

void Doorway::turn_away(const std::string& reason) {
  spare_ = {};
  for (const Visitor& visitor : waiting_) send_refusal(visitor.socket, reason);
  waiting_.clear();
  try {
    for (const Descriptor& listener : listeners_) {
      for (int turned = 0; turned < SOMAXCONN; ++turned) {
        const Descriptor socket = accept_from(listener);
        if (!socket) break;
        send_refusal(socket, reason);
      }
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the rest find their connection lost.
  }
}

}  // namespace transduct::detail::comm
