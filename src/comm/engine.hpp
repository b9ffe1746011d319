#pragma once

#include <memory>
#include <span>

#include "comm/connector.hpp"
#include "comm/progress.hpp"
#include "runtime/os/fork.hpp"
#include "transduct/communicator.hpp"

namespace transduct::detail::comm {

/// What the C++, C and Python interfaces call: it checks messages, queues them in their queues, and
/// ties them to streams. Thread-safe. Each call first reports an earlier failure that nobody has
/// seen.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  /// In the child of a fork, where its threads do not exist, the result is never destroyed.
  static std::shared_ptr<Engine> create(Roster roster);

  const Settings& settings() const { return settings_; }

  /// Throws for arguments that are wrong in themselves.
  void validate(const Message& message, const Stream& stream) const;

  /// One transfer. It blocks if the stream is null, and then allocates nothing for host memory.
  void transfer(Message message, const Stream& stream);

  /// Transfers that progress together. It returns when those with a null stream are done.
  void submit(std::span<const Call> calls);

  /// Starts a transfer in the background. That of device memory begins after the earlier work of
  /// the call's stream, but does not hold it. Its deadline runs from then, and that of host
  /// memory from the first wait for it.
  void start(const Call& call);
  /// Waits for a started transfer, and throws its failure. False if `limit` passes first.
  bool wait(Transfer& transfer, Seconds limit);
  /// Makes a device stream wait for it instead.
  void wait_on(const Stream& stream, const std::shared_ptr<Transfer>& transfer);

  /// Throws if the engine can't be used, or for a failure that nobody has seen.
  void check();

  /// Fails all transfers, here and at the peers. It never calls a device's driver, so an engine
  /// that has used a device keeps its connections until `close`.
  void abort();

  /// Waits for the queued transfers if asked to, and until what was sent is safe with the peers.
  /// Other threads' blocking calls fail. Then it frees the connections, also if it throws.
  void close(bool finish_queued);

  /// Waits for the started transfers that a stream has been made to wait for. The others may never
  /// end, so neither this nor a wait for the whole device can include them.
  void finish_awaited();

  /// Whether `close` could wait for the calling thread itself: work on a stream may have transfers
  /// queued behind it. Whoever must close an engine there leaves that to a new thread.
  bool may_wait_for_caller() const;

 private:
  /// Every descriptor, mapping and thread of an engine.
  struct Connections {
    explicit Connections(Roster roster) : connector(std::move(roster)) {}
    Connector connector;
    ProgressThread<Connector> progress{connector};
  };
  /// Keeps the connections from being freed during a call. Null once they have been, and by then
  /// every transfer is done.
  using Use = std::shared_ptr<Connections>;

  explicit Engine(Roster roster);

  Use use() const { return connections_.lock(); }
  const Roster& roster() const { return connector_.roster(); }
  void check_process() const;
  void exchange(std::span<const Call> calls);
  void admit(Transfer& transfer);
  void attach(Channel& channel, DeviceContext& device) const;
  void attach_to_host(DeviceContext& device);
  bool has_queued_work() const;
  void enter(const Call& call, bool detached);
  void hold(const Call& call, const std::shared_ptr<std::vector<TransferQueue*>>& queues);
  template <class Wait>
  void wait_or_break_off(std::span<TransferQueue* const> queues, const Wait& wait);
  void flush();
  void shut(CloseReason why);
  void settle(bool finish_queued);
  void disown_connections();
  void free_connections();

  const unsigned generation_ = os::fork_generation();
  std::atomic<CloseReason> ended_{CloseReason::none};
  FailureLog failures_;
  const Settings settings_;
  std::atomic<bool> is_freed_{false};
  std::mutex owner_mutex_;
  Use owner_;  // Under the mutex. Null once the engine has ended.
  const std::weak_ptr<Connections> connections_ = owner_;
  // These two are valid only while the caller holds a `Use`.
  Connector& connector_ = owner_->connector;
  ProgressThread<Connector>& progress_ = owner_->progress;
  std::mutex order_mutex_;  // Queues and streams must get concurrent calls in the same order.
  std::vector<std::shared_ptr<Transfer>> held_for_;  // By `wait_on`, and under the mutex.
  std::atomic<DeviceContext*> device_{nullptr};
  std::atomic<bool> attached_to_host_{false};
};

/// Makes a Communicator of any engine and back end.
struct CommunicatorAccess {
  static Communicator make(std::shared_ptr<Engine> engine, DeviceContext* device) {
    return {std::move(engine), device};
  }
};

}  // namespace transduct::detail::comm
