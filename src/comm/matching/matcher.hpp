#pragma once

#include "comm/connector.hpp"
#include "comm/matching/peer_link.hpp"
#include "comm/progress.hpp"
#include "runtime/os/fork.hpp"

namespace transduct::detail::comm {

/// Returns the error message of a call on a matcher that has been shut.
const char* reason_for_shutting(CloseReason why);

/// Sends and receives host memory by the rules of torch.distributed: a receive takes
/// the oldest message with its tag, from its source or from any source. Transfers go on whether or
/// not anybody waits, and only waits have timeouts.
///
/// A matcher has channels of its own, with a PeerLink for each; packet.hpp has the protocol.
/// Between hosts they always use TCP, so one proxy serves them all. Thread-safe.
class Matcher {
 public:
  /// Makes a matcher. The child of a fork never destroys it, since the matcher's threads do not
  /// exist there.
  static std::shared_ptr<Matcher> create(Roster roster);

  const Roster& roster() const { return connector_.roster(); }

  /// Starts a send or a receive, and returns without waiting for it.
  void start(const std::shared_ptr<Transfer>& transfer);
  /// Waits for a started transfer, and throws its failure. Returns false if `limit` passes first.
  bool wait(Transfer& transfer, Seconds limit);
  /// Fails a transfer that nobody will wait for again, so that it can't take a later message.
  /// Unless it is a receive that has no message yet, all transfers with its peer fail too.
  void withdraw(Transfer& transfer, CloseReason why, const std::string& reason);

  /// Returns whether a channel to the next rank on another host opens within `limit`. That rank
  /// need not be in a call. After a result of false, the matcher should not be used.
  bool reaches_other_host(Seconds limit);

  /// Says how ranks have left: all those of this host, and any others that have a channel.
  std::vector<std::string> departures() const;

  /// Fails the pending transfers, and tells the peers `why`. Messages whose sends have ended can
  /// still be received.
  void shut(CloseReason why);

  // ProgressThread uses the methods of this group, and treats the whole matcher as one queue.
  const Doorbell& doorbell() const { return connector_.doorbell(); }
  static std::uint32_t doorbell_bit() { return doorbell_bits::all_queues; }
  template <class Visit>
  void for_background_queues(const Visit& visit) {
    if (busy_) visit(*this);
  }
  bool advance();
  TransferQueue::Inspection inspect(bool count_unreached = false);

 private:
  explicit Matcher(Roster roster);

  std::unique_lock<std::mutex> lock();
  void check_usable() const;
  void watch_peers();
  bool advance_locked();
  bool advance_with_proxy();
  void adopt_channels();
  void post(const std::shared_ptr<Transfer>& receive);
  void forget(const PeerLink& link);
  bool fail_receives_from(int source, const std::string& problem);
  void check_sources();

  const unsigned generation_ = os::fork_generation();
  std::atomic<CloseReason> ended_{CloseReason::none};
  Connector connector_;
  std::atomic<bool> watching_{false};
  std::atomic<bool> busy_{false};
  std::atomic<int> lockers_{0};  // The number of threads that wait for the mutex.

  std::mutex mutex_;  // Guards the members of this group.
  Unmatched unmatched_;
  std::vector<std::unique_ptr<PeerLink>> links_;
  std::vector<PeerLink*> by_peer_;
  Proxy* proxy_ = nullptr;          // This is null until a link leads to another host.
  bool awaits_any_source_ = false;  // This may stay true after the last such receive has ended.
  // Says how a peer was lost, until a receive from any source has failed with that.
  std::string unreported_loss_;

  ProgressThread<Matcher> progress_{*this};
};

}  // namespace transduct::detail::comm
