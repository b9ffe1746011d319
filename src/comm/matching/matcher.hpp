#pragma once

#include "comm/connector.hpp"
#include "comm/matching/peer_link.hpp"
#include "comm/progress.hpp"
#include "runtime/os/fork.hpp"

namespace transduct::detail::comm {

/// The error of a call on a matcher that has been shut.
const char* reason_for_shutting(CloseReason why);

/// Send and receive of host memory within a host, by the rules of torch.distributed: a receive
/// takes the oldest message with its tag from its source, or from any. Transfers go on whether or
/// not anybody waits, and only waits have deadlines. Thread-safe.
class Matcher {
 public:
  /// In the child of a fork, where its threads do not exist, the result is never destroyed.
  static std::shared_ptr<Matcher> create(Roster roster);

  const Roster& roster() const { return connector_.roster(); }

  void start(const std::shared_ptr<Transfer>& transfer);
  /// Waits for a started transfer, and throws its failure. False if `limit` passes first.
  bool wait(Transfer& transfer, Seconds limit);
  /// Fails a transfer that nobody will wait for again, so that it can't take a later message. If
  /// the peer knows of it already, all transfers with that peer fail.
  void withdraw(Transfer& transfer, CloseReason why, const std::string& reason);

  /// What is known of each rank of this host that has left.
  std::vector<std::string> departures() const;

  /// Fails what is pending. Messages whose sends have ended can still be received.
  void shut(CloseReason why);

  // To ProgressThread, the whole matcher is one queue.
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
  std::atomic<int> lockers_{0};  // Threads that wait for the mutex.

  std::mutex mutex_;  // Guards the rest.
  Unmatched unmatched_;
  std::vector<std::unique_ptr<PeerLink>> links_;
  std::vector<PeerLink*> by_peer_;
  bool awaits_any_source_ = false;  // May be true when no such receive is left.
  std::string unreported_loss_;     // Of a peer, for the receives from any source.

  ProgressThread<Matcher> progress_{*this};
};

}  // namespace transduct::detail::comm
