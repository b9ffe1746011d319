// Frames are the messages by which ranks meet and open channels. They travel over sockets. A frame
// is a Preamble and a body and, on a local socket, may carry file descriptors.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "comm/system/os.hpp"

namespace transduct::detail::comm {

/// Raise this with any change to a frame's body, to the rings' layout or to their rules.
inline constexpr std::uint32_t protocol_version = 4;

enum class FrameKind : std::uint32_t {
  refusal,  ///< Refuses a request. The body says why.
  join,     ///< Asks rank 0 to join. The body is a `JoinRequest`.
  roster,   ///< Rank 0's answer to `join`. The body is every rank's `Member`.
  open,     ///< Asks for a channel. The body is a `Handshake`.
  opened,   ///< Grants a channel. The body is a `Handshake`.
  crossed,  ///< Answers `open` if the answering rank is opening that channel already.
};

/// The start of every frame. Its layout is the same in all versions, so that a mismatch of versions
/// can be reported.
struct Preamble {
  char magic[8] = {'t', 'r', 'n', 's', 'd', 'u', 'c', 't'};
  std::uint32_t protocol = protocol_version;
  FrameKind kind = FrameKind::refusal;
  std::uint64_t body_bytes = 0;
  char release[24] = {};
  char token[128] = {};
};

/// Returns the bytes of a plain struct.
template <class Plain>
std::string bytes_of(const Plain& value) {
  static_assert(std::has_unique_object_representations_v<Plain>, "padding would be sent");
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

/// Returns a peer's text, cut at the first null and made safe to print.
std::string printable(std::string_view text);

template <std::size_t size>
std::string printable(const char (&field)[size]) {
  return printable(std::string_view(field, size));
}

/// Sends a frame, and returns whether all of it was written. Only the side that connected sends the
/// token.
bool send_frame(const Descriptor& socket, FrameKind kind, std::string_view body,
                const Deadline& deadline, std::string_view token = {},
                std::initializer_list<int> files = {});

/// Tells the other end why it is refused, unless that would block.
void send_refusal(const Descriptor& socket, std::string_view reason);

/// A frame as it arrives. Nothing in it is trusted.
class Frame {
 public:
  enum class State { partial, whole, failed };

  Preamble preamble;
  std::string body;
  std::vector<Descriptor> files;
  /// Whether this process had no descriptor left for the frame's files, or for its socket.
  bool lacked_descriptors = false;

  /// Reads what has arrived, without blocking. The result is `failed` if the socket is closed, if
  /// the bytes are no frame, or if the body is longer than `longest`.
  State read(const Descriptor& socket, std::size_t longest);

  /// Waits for the answer of `rank`. Throws an error that names the rank after a timeout or a lost
  /// connection, or for a refusal. It also throws for another version, and if this process has no
  /// descriptors left for the answer's files.
  static Frame answer_of(int rank, const Descriptor& socket, const Deadline& deadline);

  bool has_token(std::string_view token) const;

  /// Throws, naming both versions, unless the sender speaks our protocol.
  void check_version() const;

  /// Copies the start of the body to `value`. Returns false if the body is too short.
  template <class Plain>
  bool starts_with(Plain& value) const {
    if (body.size() < sizeof value) return false;
    std::memcpy(&value, body.data(), sizeof value);
    return true;
  }

 private:
  std::size_t received_ = 0;
};

}  // namespace transduct::detail::comm
