// The records of one send or receive: its arguments, and its state while it is under way.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <thread>

#include "comm/device/device_context.hpp"
#include "comm/message/element.hpp"
#include "comm/message/strided.hpp"
#include "comm/status/failure.hpp"

namespace transduct::detail::comm {

class TransferQueue;

/// The peer of a receive that takes a message from anybody. Only a Matcher has such receives.
inline constexpr int any_source = -1;

/// The arguments of a send or a receive.
struct Message {
  bool sending = false;
  std::byte* data = nullptr;
  std::uint64_t count = 0;
  Element element = 0;
  int peer = 0;
  std::int32_t tag = 0;
  DeviceContext* device = nullptr;        ///< This is null for host memory.
  std::shared_ptr<const Strided> layout;  ///< This is null for contiguous memory.

  std::uint64_t bytes() const { return count * elements[element].size; }
  const char* verb() const { return sending ? "send" : "recv"; }
  /// Names the call, for error messages.
  std::string describe() const {
    if (peer == any_source) return "recv from any rank";
    return (sending ? "send to rank " : "recv from rank ") + std::to_string(peer);
  }
};

/// The state of one send or receive, from its call to its end. The call fixes its place in a
/// TransferQueue. The transfer starts once it is first in that queue and its stream has *reached*
/// it, which means that the stream's earlier work has ended.
struct Transfer {
  explicit Transfer(Message message) : message(std::move(message)) {}

  Message message;

  // The call sets the fields of this group before it pushes the transfer.

  TransferQueue* queue = nullptr;
  /// True if the transfer was queued in a way that may outlast its call. Its array must then be
  /// kept alive until `done`, and a group does not reuse this record.
  bool entered = false;
  /// True for a send whose chunks are narrow; see Ring.
  bool narrow = false;
  /// Only a transfer of device memory has a fence, which it uses in place of `reached`.
  Fence fence;
  /// The number of the transfer's kernel on the queue's CopyStream, or 0 if it has no kernel.
  std::uint64_t kernel = 0;
  bool in_background = false;  ///< True if the progress thread moves the transfer.
  /// Where a failure is left. It is null if the caller waits and so gets the failure itself.
  FailureLog* log = nullptr;
  /// Keeps the transfer alive until it is done, unless its caller does that.
  std::shared_ptr<Transfer> self;
  /// The calling thread, if no other thread can wait for the transfer. When that thread finishes
  /// the transfer itself, it needs no wake-up, and so sets `done` with a cheaper memory order.
  std::thread::id only_waiter;

  /// Links the transfers of a queue.
  Transfer* next = nullptr;
  std::atomic<bool> reached{false};
  /// The timeout of a transfer does not run until somebody waits for it.
  std::atomic<bool> awaited{true};
  std::atomic<bool> done{false};
  /// This may be read once `done` is set, and is null after success.
  std::shared_ptr<Failure> failure;
  /// For a Matcher's receive, the rank whose message it has taken.
  int sender = any_source;

  bool is_ready() const { return fence ? fence.is_reached() : reached.load(); }
};

/// A transfer and the stream that orders it.
struct Call {
  std::shared_ptr<Transfer> transfer;
  Stream stream;
};

}  // namespace transduct::detail::comm
