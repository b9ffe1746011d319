#include "comm/rendezvous/frame.hpp"

#include <poll.h>

#include "runtime/errors/fail.hpp"
#include "transduct/version.hpp"

namespace transduct::detail::comm {
namespace {

// A frame carries at most a rank's doorbell and a channel's rings.
constexpr std::size_t most_files = 2;
constexpr std::size_t longest_printed = 600;  // Keeps a peer from flooding an error message.
constexpr std::size_t longest_answer = std::size_t{1} << 20;

/// The arguments of `sendmsg` and `recvmsg`: one piece of data, and room for the descriptors that
/// go with it.
struct SocketMessage {
  iovec data;
  alignas(cmsghdr) char control[CMSG_SPACE(most_files * sizeof(int))] = {};
  msghdr header{};

  SocketMessage(char* bytes, std::size_t count, std::size_t files) : data{bytes, count} {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    if (files == 0) return;
    header.msg_control = control;
    header.msg_controllen = CMSG_SPACE(files * sizeof(int));
  }
};

void take_files(msghdr& header, std::vector<Descriptor>& files) {
  const cmsghdr* control = CMSG_FIRSTHDR(&header);
  if (control == nullptr || control->cmsg_type != SCM_RIGHTS) return;
  for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= control->cmsg_len; at += sizeof(int)) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(control) + at, sizeof number);
    files.emplace_back(number);
  }
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result(text.substr(0, std::min(text.find('\0'), longest_printed)));
  for (char& letter : result) {
    if (letter < ' ' || letter > '~') letter = '?';
  }
  return result;
}

bool send_frame(const Descriptor& socket, FrameKind kind, std::string_view body,
                const Deadline& deadline, std::string_view token,
                std::initializer_list<int> files) {
  // The answer to `open` brings a descriptor, so we check now that one is free. If we failed only
  // on the answer, the peer would take us for dead.
  if (kind == FrameKind::open && files.size() > 0 && !os::placeholder()) {
    fail(ErrorCode::runtime, os::out_of_descriptors());
  }
  Preamble preamble{.kind = kind, .body_bytes = body.size()};
  std::string_view(version()).copy(preamble.release, sizeof preamble.release);
  token.copy(preamble.token, sizeof preamble.token);
  std::string bytes = bytes_of(preamble).append(body);
  for (std::size_t sent = 0; sent < bytes.size();) {
    SocketMessage message(bytes.data() + sent, bytes.size() - sent, sent == 0 ? files.size() : 0);
    if (cmsghdr* control = CMSG_FIRSTHDR(&message.header)) {
      control->cmsg_len = CMSG_LEN(files.size() * sizeof(int));
      control->cmsg_level = SOL_SOCKET;
      control->cmsg_type = SCM_RIGHTS;
      std::memcpy(CMSG_DATA(control), files.begin(), files.size() * sizeof(int));
    }
    const ssize_t count = sendmsg(socket.get(), &message.header, MSG_NOSIGNAL);
    if (count >= 0) {
      sent += count;
    } else if (errno != EAGAIN || !wait_for(socket, POLLOUT, deadline)) {
      return false;
    }
  }
  return true;
}

void send_refusal(const Descriptor& socket, std::string_view reason) {
  send_frame(socket, FrameKind::refusal, reason, Deadline(Seconds::zero()));
}

Frame::State Frame::read(const Descriptor& socket, std::size_t longest) {
  while (received_ < sizeof preamble + body.size()) {
    const bool in_body = received_ >= sizeof preamble;
    char* next = in_body ? body.data() + (received_ - sizeof preamble)
                         : reinterpret_cast<char*>(&preamble) + received_;
    SocketMessage message(next, sizeof preamble + body.size() - received_, most_files);
    const ssize_t count = recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC);
    if (count <= 0) return count < 0 && errno == EAGAIN ? State::partial : State::failed;
    take_files(message.header, files);
    // Linux drops the files that it has no descriptor for, and those that the message can't hold.
    if ((message.header.msg_flags & MSG_CTRUNC) != 0 && files.size() < most_files) {
      lacked_descriptors = true;
    }
    received_ += count;
    const bool is_ours = std::memcmp(preamble.magic, Preamble().magic, sizeof preamble.magic) == 0;
    if (!is_ours || files.size() > most_files) return State::failed;
    if (received_ == sizeof preamble) {
      if (preamble.body_bytes > longest) return State::failed;
      body.resize(preamble.body_bytes);
    }
  }
  return State::whole;
}

Frame Frame::answer_of(int rank, const Descriptor& socket, const Deadline& deadline) {
  Frame frame;
  for (State state = State::partial; state != State::whole;) {
    if (!wait_for(socket, POLLIN, deadline)) {
      fail(ErrorCode::runtime, "timed out after ", deadline.seconds(), " s waiting for rank ",
           rank);
    }
    state = frame.read(socket, longest_answer);
    if (state == State::failed) fail(ErrorCode::runtime, "rank ", rank, " was lost during set-up");
  }
  frame.check_version();
  if (frame.lacked_descriptors) fail(ErrorCode::runtime, os::out_of_descriptors());
  if (frame.preamble.kind == FrameKind::refusal) {
    fail(ErrorCode::runtime, "refused by rank ", rank, ": ", printable(frame.body));
  }
  return frame;
}

bool Frame::has_token(std::string_view token) const {
  char expected[sizeof preamble.token] = {};
  token.copy(expected, sizeof expected);
  int difference = 0;  // Every byte is compared, so that the time taken tells nothing.
  for (std::size_t i = 0; i < sizeof expected; ++i) difference |= expected[i] ^ preamble.token[i];
  return difference == 0;
}

void Frame::check_version() const {
  if (preamble.protocol == protocol_version) return;
  fail(ErrorCode::runtime, "version mismatch: one rank has transduct ", version(), " (protocol ",
       protocol_version, ") and another has ", printable(preamble.release), " (protocol ",
       preamble.protocol, ")");
}

}  // namespace transduct::detail::comm
