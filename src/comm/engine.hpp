#pragma once

#include <memory>
#include <span>

#include "comm/connector.hpp"
#include "comm/progress.hpp"
#include "runtime/os/fork.hpp"
#include "transduct/communicator.hpp"

namespace transduct::detail::comm {

/// The implementation of a Communicator, which the C++, C and Python interfaces share. It checks
/// each message, pushes it to the TransferQueue of its peer, and ties it to its stream. The
/// transfer is then moved by one of three threads:
///
/// - the caller's, if the call blocks;
/// - the stream's worker, if the call has a host stream;
/// - the ProgressThread, for device memory and for `start`.
///
/// Thread-safe. Each call first throws any earlier failure that nobody has seen.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  /// Makes an engine. The child of a fork never destroys it, since the engine's threads do not
  /// exist there.
  static std::shared_ptr<Engine> create(Roster roster);

  const Settings& settings() const { return settings_; }

  /// Throws for a bad rank, count, buffer or stream.
  void validate(const Message& message, const Stream& stream) const;

  /// Makes one transfer. If the stream is null, the call blocks, and for host memory it then
  /// allocates nothing.
  void transfer(Message message, const Stream& stream);

  /// Makes a group of transfers, which progress together. Returns when those with a null stream are
  /// done.
  void submit(std::span<const Call> calls);

  /// Starts a transfer in the background, as `isend` and `irecv` do.
  ///
  /// A transfer of device memory begins after the earlier work of the call's stream, and its
  /// timeout runs from then. The stream's later work does not wait for it. The timeout of a
  /// transfer of host memory runs from the first `wait`.
  void start(const Call& call);
  /// Waits for a started transfer, and throws its failure. Returns false if `limit` passes first.
  bool wait(Transfer& transfer, Seconds limit);
  /// Makes a device stream wait for a started transfer, without blocking the caller.
  void wait_on(const Stream& stream, const std::shared_ptr<Transfer>& transfer);

  /// Throws if the engine can't be used, or for a failure that nobody has seen.
  void check();

  /// Fails all transfers, here and at the peers. It never calls a device's driver, so an engine
  /// that has used a device keeps its connections until `close`.
  void abort();

  /// Waits for the queued transfers if `finish_queued`, and then until no message that was sent can
  /// be lost. Other threads' blocking calls fail. It frees the connections even if it throws.
  void close(bool finish_queued);

  /// Waits for the started transfers that were given to `wait_on`. Other started transfers may
  /// never end, so a rank that is closing must not wait for them, nor for the whole device.
  void finish_awaited();

  /// Whether `close` would deadlock on this thread. That is so on a stream's worker while transfers
  /// are queued, since they may be behind the work that is running. The caller must then close the
  /// engine on a new thread.
  bool may_wait_for_caller() const;

 private:
  /// Every descriptor, mapping and thread of an engine.
  struct Connections {
    explicit Connections(Roster roster)
        : connector(std::move(roster), /*prefers_ucx=*/!variable("UCX_NET_DEVICES").empty()) {}
    Connector connector;
    ProgressThread<Connector> progress{connector};
  };
  /// A call holds a `Use` so that `close` does not free the connections under it. `use()` returns
  /// null once they have been freed, and by then every transfer is done.
  using Use = std::shared_ptr<Connections>;

  explicit Engine(Roster roster);

  Use use() const { return connections_.lock(); }
  const Roster& roster() const { return connector_.roster(); }
  /// Throws in the child of a fork.
  void check_process() const;

  // The steps of a transfer, and then those of closing, are described where they are defined: in
  // engine.cpp and engine_lifetime.cpp.
  void exchange(std::span<const Call> calls);
  void admit(Transfer& transfer);
  void attach(Channel& channel, DeviceContext& device) const;
  void attach_to_host(DeviceContext& device);
  bool has_queued_work() const;
  void enter(const Call& call, bool detached);
  void hold(const Call& call, const std::shared_ptr<std::vector<TransferQueue*>>& queues);
  void flush();
  void shut(CloseReason why);
  void settle(bool finish_queued);
  void disown_connections();
  void free_connections();

  const unsigned generation_ = os::fork_generation();
  std::atomic<CloseReason> ended_{CloseReason::none};  // Set by the first `close` or `abort`.
  FailureLog failures_;
  const Settings settings_;
  std::atomic<bool> is_freed_{false};  // Set once the last `Use` has freed the connections.
  std::mutex owner_mutex_;
  // The engine's own reference, under `owner_mutex_`. It is null once the engine has ended.
  Use owner_;
  const std::weak_ptr<Connections> connections_ = owner_;
  // These two are valid only while the caller holds a `Use`.
  Connector& connector_ = owner_->connector;
  ProgressThread<Connector>& progress_ = owner_->progress;
  // Held while transfers are pushed and launched, so that queues and streams get concurrent calls
  // in the same order.
  std::mutex order_mutex_;
  // The transfers that were given to `wait_on`. `order_mutex_` guards the list.
  std::vector<std::shared_ptr<Transfer>> held_for_;
  // The device of the first transfer of device memory. Transfers on any other are refused.
  std::atomic<DeviceContext*> device_{nullptr};
  // Whether `device_` has been attached to the channels of all ranks on this host.
  std::atomic<bool> attached_to_host_{false};
};

/// Reaches the private constructor of Communicator, so that tests can give it an emulated device.
struct CommunicatorAccess {
  static Communicator make(std::shared_ptr<Engine> engine, DeviceContext* device) {
    return {std::move(engine), device};
  }
};

}  // namespace transduct::detail::comm
