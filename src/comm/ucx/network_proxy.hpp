#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "comm/channel/channel.hpp"
#include "comm/system/os.hpp"

namespace transduct::detail::comm {

/// The transport between hosts. Each side of a channel has its own copy of the rings, and this
/// thread stands at their far end: it carries filled slots one way and freed slots the other.
class NetworkProxy : public Proxy {
 public:
  /// What the two sides of a channel tell each other over its socket.
  struct Route {
    std::string peer_address;
    std::uint64_t own_key;  ///< Random tags, so that only the peer can fill our slots.
    std::uint64_t peer_key;
  };

  /// Loads UCX, and uses only the network interface that has `local`. Throws `unsupported`, saying
  /// why, if this build or this machine has no UCX.
  static std::unique_ptr<NetworkProxy> start(const Address& local);

  virtual ~NetworkProxy() = default;
  virtual const std::string& address() const = 0;
  /// Wakes the thread.
  virtual Doorbell doorbell() = 0;
  /// Serves `channel` until `stop`.
  virtual void attach_endpoint(Channel& channel, Route route) = 0;
  /// Lets go of all channels. The doorbell may still be rung.
  virtual void stop() = 0;
};

}  // namespace transduct::detail::comm
