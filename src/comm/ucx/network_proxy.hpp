#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "comm/channel/channel.hpp"
#include "comm/system/os.hpp"

namespace transduct::detail::comm {

/// The Proxy as a Connector sees it. One proxy serves all of a rank's channels to other hosts,
/// through UCX. This interface keeps UCX's headers out of the other files, so a build can do
/// without them.
class NetworkProxy : public Proxy {
 public:
  /// What the two sides of a channel tell each other over its socket.
  struct Route {
    std::string peer_address;
    /// The keys are random UCX tags, so that only the peer can fill our slots.
    std::uint64_t own_key;
    std::uint64_t peer_key;
  };

  /// Loads UCX and starts a proxy, which uses only the network interface that has the address
  /// `local`. Throws `unsupported`, saying why, if this build or this machine has no UCX.
  static std::unique_ptr<NetworkProxy> start(const Address& local);

  virtual ~NetworkProxy() = default;
  /// Returns the UCX address by which peers reach this proxy.
  virtual const std::string& address() const = 0;
  /// Describes the sizes of UCX's TCP segments. Two proxies can talk only if theirs are the same.
  virtual const std::string& segment_sizes() const = 0;
  /// Returns the doorbell that wakes the proxy's thread. Queues ring it in place of the peer's.
  virtual Doorbell doorbell() = 0;
  /// Serves `channel` until `stop`.
  virtual void attach_endpoint(Channel& channel, Route route) = 0;
  /// Stops the thread, and closes all endpoints. The doorbell may still be rung afterwards.
  virtual void stop() = 0;
};

}  // namespace transduct::detail::comm
