#pragma once

#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "comm/network/transport.hpp"

namespace transduct::detail::comm {

/// Advances a transport, on the threads that wait for its transfers or else on a thread of its own.
/// One proxy serves all of a rank's channels that use that transport.
class NetworkProxy final : public Proxy {
 public:
  explicit NetworkProxy(std::unique_ptr<NetworkTransport> transport)
      : description_(transport->describe()), transport_(std::move(transport)) {}
  ~NetworkProxy() { stop(); }

  const NetworkTransport::Description& description() const { return description_; }
  /// Returns the doorbell that wakes the proxy's thread. Queues ring it in place of the peer's.
  Doorbell doorbell() { return Doorbell(&doorbell_words_, &wakeup_); }
  /// Serves `channel` until `stop`.
  void attach(Channel& channel, UcxRoute route);
  /// Stops the thread, and ends all connections. The doorbell may still be rung afterwards.
  void stop();

  bool progress(bool flush_acks) override;
  void resume_thread() override;
  bool uses_channel_socket() const override { return description_.uses_channel_socket; }

 private:
  bool advance(bool flush_acks);
  void run();
  void pause_for_callers();
  void sleep_until_traffic();

  const NetworkTransport::Description description_;
  std::mutex transport_mutex_;
  std::unique_ptr<NetworkTransport> transport_;  // This is null after `stop`.
  // New channels wait here, so that `attach` need not wait for a thread that is copying.
  std::mutex new_channels_mutex_;
  std::vector<std::pair<Channel*, UcxRoute>> new_channels_;

  Doorbell::Words doorbell_words_{};
  Wakeup wakeup_;
  std::atomic<bool> caller_progressed_{false};
  std::atomic<bool> paused_{false};
  std::atomic<bool> stopping_{false};
  std::thread thread_{[this] { run(); }};
};

}  // namespace transduct::detail::comm
