#pragma once

#include <poll.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "comm/channel/channel.hpp"

namespace transduct::detail::comm {

/// What the two sides of a channel tell each other so that UCX can connect them. TCP needs none of
/// this, since it uses the socket over which the channel was opened.
struct UcxRoute {
  std::string peer_address;
  /// The keys are random UCX tags, so that only the peer can fill our slots.
  std::uint64_t own_key = 0;
  std::uint64_t peer_key = 0;
};

/// Moves the slots of a rank's channels over one kind of network. It has an endpoint for each
/// channel. A NetworkProxy owns it, and calls it from one thread at a time.
class NetworkTransport {
 public:
  struct Description {
    /// See `Proxy::uses_channel_socket`.
    bool uses_channel_socket = false;
    /// The address by which peers reach a UCX transport.
    std::string ucx_address;
    /// The sizes of UCX's TCP segments. Two ranks can talk only if theirs are the same.
    std::string segment_sizes;
  };

  virtual ~NetworkTransport() = default;
  virtual Description describe() const = 0;
  /// Makes an endpoint for `channel`, which must outlive the transport.
  virtual void attach(Channel& channel, UcxRoute route) = 0;
  /// Sends and receives whatever is ready, without blocking, and returns whether anything moved.
  /// Unless `flush_acks`, an ack is held back until it frees several slots.
  virtual bool advance(bool flush_acks) = 0;
  /// Adds the descriptors whose events mean that `advance` has work. Returns false if it has work
  /// already, so that the caller must not sleep.
  virtual bool prepare_to_sleep(std::vector<pollfd>& watched) = 0;
  /// Ends every connection, and waits for none after `deadline`.
  virtual void close(const Deadline& deadline) = 0;
};

std::unique_ptr<NetworkTransport> make_tcp_transport();

/// Loads UCX. Throws `unsupported`, saying why, if this build or this machine has none.
std::unique_ptr<NetworkTransport> make_ucx_transport();

}  // namespace transduct::detail::comm
