#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <string>

#include "transduct/dtype.hpp"
#include "transduct/stream.hpp"

namespace transduct {

namespace detail::comm {
class DeviceContext;
class Engine;
struct CommunicatorAccess;
}  // namespace detail::comm

struct CommunicatorOptions {
  /// Tells apart communicators that meet at one place. The same on all ranks; up to 64 bytes.
  std::string name{};
  /// Where this rank's buffers and streams are.
  Device device{};
  /// How long set-up, or a transfer that its stream has reached, may stand still.
  std::chrono::duration<double> timeout{300};
  /// The job's secret, which ranks on different hosts need; up to 128 bytes. If it is empty, the
  /// variable TRANSDUCT_TOKEN is used.
  std::string token{};
};

/// One rank's end of a job whose ranks send one another messages. Any thread may use it.
///
/// Messages between two ranks match in the order of the calls, across all streams. A receive whose
/// count, dtype or tag is not the sender's fails, leaves its buffer untouched and drops the
/// message. A failure in queued work is thrown by the stream's `synchronize`, by `check`, or by the
/// next call, which then queues nothing.
class TRANSDUCT_API Communicator {
 public:
  class Group;

  /// Returns once all ranks have arrived at `rendezvous`: a path, which serves as a name on this
  /// host and is never created, or "tcp://host:port", where rank 0 listens.
  Communicator(int rank, int size, const std::string& rendezvous,
               const CommunicatorOptions& options = {});
  /// Takes rank, size and rendezvous from the variables that torchrun, mpirun or srun has set.
  static Communicator from_environment(const CommunicatorOptions& options = {});

  Communicator(Communicator&&) noexcept = default;
  /// Closes it and throws nothing. During stack unwinding, queued transfers fail at once. In work
  /// on a stream it returns at once, and the communicator closes when its transfers have ended.
  ~Communicator();

  const std::string& name() const;
  int rank() const;
  int size() const;
  Device device() const;
  std::chrono::duration<double> timeout() const;

  /// Sends `count` elements after the stream's earlier work. Later work may reuse the buffer.
  void send(const void* buffer, std::size_t count, DType dtype, int dest, const Stream& stream = {},
            int tag = 0) const;
  /// Receives them after the stream's earlier work. Later work sees the buffer filled.
  void recv(void* buffer, std::size_t count, DType dtype, int source, const Stream& stream = {},
            int tag = 0) const;

  /// Throws the failures of queued work that nobody has seen yet, as one. It does not wait.
  void check() const;
  /// Fails all pending and later transfers, here and at the peers' ends.
  void abort() const;
  /// Waits for the queued transfers, leaves the job, and throws an unseen failure. Messages that
  /// were sent can still be received. No descriptor, mapping or thread is left.
  void close() const;

 private:
  friend struct detail::comm::CommunicatorAccess;
  Communicator(std::shared_ptr<detail::comm::Engine> engine, detail::comm::DeviceContext* device);
  detail::comm::Engine& engine() const;

  detail::comm::DeviceContext* device_;
  std::shared_ptr<detail::comm::Engine> engine_;
};

/// Calls that progress together, so that an exchange can't deadlock. Only in a group may a rank
/// send to itself.
class TRANSDUCT_API Communicator::Group {
 public:
  explicit Group(const Communicator& communicator);
  /// Drops the calls that were not submitted.
  ~Group();

  void send(const void* buffer, std::size_t count, DType dtype, int dest, const Stream& stream = {},
            int tag = 0);
  void recv(void* buffer, std::size_t count, DType dtype, int source, const Stream& stream = {},
            int tag = 0);

  /// Queues the calls in their order, waits for those with a null stream, and is empty again.
  /// Throws, and queues nothing, if a receive's buffer overlaps that of a send, or that of a
  /// receive from another rank.
  void submit();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace transduct
