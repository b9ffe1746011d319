// The messages of set-up, which travel over sockets.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "comm/system/os.hpp"

namespace transduct::detail::comm {

/// Changes with any frame's body, the rings' layout or their rules.
inline constexpr std::uint32_t protocol_version = 2;

enum class FrameKind : std::uint32_t {
  refusal,  ///< The body says why.
  join,     ///< To rank 0: a `JoinRequest`.
  roster,   ///< From rank 0: every `Member`.
  open,     ///< An `Handshake` and its files or UCX address.
  opened,   ///< The same, in answer.
  crossed,  ///< The other side is opening this channel already.
};

/// Starts every frame. It is the same in all versions, so that a mismatch can be reported.
struct Preamble {
  char magic[8] = {'t', 'r', 'n', 's', 'd', 'u', 'c', 't'};
  std::uint32_t protocol = protocol_version;
  FrameKind kind = FrameKind::refusal;
  std::uint64_t body_bytes = 0;
  char release[24] = {};
  char token[128] = {};
};

/// The bytes of a plain struct.
template <class Plain>
std::string bytes_of(const Plain& value) {
  static_assert(std::has_unique_object_representations_v<Plain>, "padding would be sent");
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

/// A peer's text, cut at the first null and made safe to print.
std::string printable(std::string_view text);

template <std::size_t size>
std::string printable(const char (&field)[size]) {
  return printable(std::string_view(field, size));
}

/// Whether all of the frame was written. Only the side that connected sends the token.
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

  /// Reads what has arrived. `failed` is a closed socket, or bytes that are no frame of at most
  /// `longest` bytes.
  State read(const Descriptor& socket, std::size_t longest);

  /// Waits for the answer of `rank`. Throws, naming it, for silence, a lost connection, a refusal
  /// or another version, and also if this process can't take the answer's files.
  static Frame answer_of(int rank, const Descriptor& socket, const Deadline& deadline);

  bool has_token(std::string_view token) const;

  /// Throws, naming both versions, unless the sender speaks our protocol.
  void check_version() const;

  /// Reads the struct that the body starts with. False if it is too short.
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
