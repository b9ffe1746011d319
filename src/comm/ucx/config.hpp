#pragma once

#include <memory>
#include <string>

#include "comm/rendezvous/rendezvous.hpp"
#include "comm/ucx/library.hpp"

namespace transduct::detail::comm {

/// UCX's settings: the user's variables, and our defaults for those that are not set.
class UcxConfig {
 public:
  UcxConfig() {
    ucp_config_t* config = nullptr;
    ucx_.check(ucx_.ucp_config_read(nullptr, nullptr, &config), "ucp_config_read");
    config_.reset(config);
    set_default("TLS", "^sm");  // Otherwise UCX makes shared segments of its own.
    if (names_only_tcp(user_setting("NET_DEVICES"))) set_defaults_for_tcp();
  }

  const ucp_config_t* get() const { return config_.get(); }
  /// The sizes of the segments that UCX sends and receives, as in "1M,1M". An empty size is UCX's
  /// own default. Peers compare this text, since they can talk only if their sizes agree.
  const std::string& segment_sizes() const { return segment_sizes_; }

 private:
  /// The environment variable UCX_`name`, which is empty if it is not set.
  static std::string user_setting(const std::string& name) {
    return variable(("UCX_" + name).c_str());
  }

  static bool names_only_tcp(const std::string& devices) {
    // An RDMA device is named with its port, as in "mlx5_0:1". Any other device means TCP.
    return devices != "all" && devices.find(':') == std::string::npos;
  }

  void set_defaults_for_tcp() {
    // Every slot has its receive posted already, so UCX need not ask the receiver first.
    set_default("RNDV_THRESH", "inf");
    // UCX must copy each chunk to its own buffer. If a connection is reset in the middle of a
    // zero-copy send, UCX 1.13 completes that send twice, and aborts the process.
    set_default("ZCOPY_THRESH", "inf");
    // Keepalive would end a connection after an outage of 20 s, whatever the user's timeout.
    set_default("KEEPALIVE_INTERVAL", "inf");
    set_default("TCP_KEEPIDLE", "inf");
    // A blocking connect would hold the proxy for minutes, if the peer's address drops packets.
    set_default("TCP_CONN_NB", "y");
    // A chunk travels in one piece, where UCX would cut it into segments of 8 KiB. The two sizes
    // depend on each other, so a user who sets one gets neither of ours.
    if (segment_sizes_ == "," && set_default("TCP_TX_SEG_SIZE", "1M")) {
      set_default("TCP_RX_SEG_SIZE", "1M");
      segment_sizes_ = "1M,1M";
    }
  }

  /// Sets the option of the variable UCX_`name`, and returns whether that was done. UCX before 1.12
  /// refuses a transport's options here, and works without them.
  bool set_default(std::string name, const std::string& value) {
    if (!user_setting(name).empty()) return false;
    // Before version 1.17, UCX knows a transport's option only without the transport's name.
    constexpr unsigned first_with_prefixes = 17;
    constexpr std::string_view prefix = "TCP_";
    unsigned major = 0, minor = 0, release = 0;
    ucx_.ucp_get_version(&major, &minor, &release);
    if (major == 1 && minor < first_with_prefixes && name.starts_with(prefix)) {
      name.erase(0, prefix.size());
    }
    return ucx_.ucp_config_modify(config_.get(), name.c_str(), value.c_str()) == UCS_OK;
  }

  const Ucx& ucx_ = Ucx::get();
  std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> config_{nullptr, ucx_.ucp_config_release};
  std::string segment_sizes_ =
      user_setting("TCP_TX_SEG_SIZE") + ',' + user_setting("TCP_RX_SEG_SIZE");
};

}  // namespace transduct::detail::comm
