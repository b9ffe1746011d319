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
  DeviceContext* device = nullptr;        ///< Null for host memory.
  std::shared_ptr<const Strided> layout;  ///< Null for contiguous memory.

  std::uint64_t bytes() const { return count * elements[element].size; }
  const char* verb() const { return sending ? "send" : "recv"; }
  /// How errors name the call.
  std::string describe() const {
    if (peer == any_source) return "recv from any rank";
    return (sending ? "send to rank " : "recv from rank ") + std::to_string(peer);
  }
};

/// A message from its call to its end. The call fixes its place in its queue; it starts once it is
/// first there and its stream has reached it.
struct Transfer {
  explicit Transfer(Message message) : message(std::move(message)) {}

  Message message;

  // Set before it enters its queue.
  TransferQueue* queue = nullptr;
  bool entered = false;  ///< Whether it may outlast its call.
  Fence fence;           ///< Of device memory, where it takes the place of `reached`.
  std::uint64_t kernel =
      0;  ///< Its number on the queue's CopyStream, if it has device memory to copy.
  bool in_background = false;      ///< The progress thread moves it, not its caller or stream.
  FailureLog* log = nullptr;       ///< Null if the caller waits for it.
  std::shared_ptr<Transfer> self;  ///< Keeps one that is not on a caller's stack alive.
  std::thread::id only_waiter;     ///< Set if no other thread waits for the transfer.

  Transfer* next = nullptr;
  std::atomic<bool> reached{false};
  std::atomic<bool> awaited{true};  ///< Until it is, its deadline does not run.
  std::atomic<bool> done{false};
  std::shared_ptr<Failure> failure;  ///< To be read once it is done.
  int sender = any_source;           ///< Of the message that a Matcher has matched with it.

  bool is_ready() const { return fence ? fence.is_reached() : reached.load(); }
};

/// A transfer and the stream that orders it.
struct Call {
  std::shared_ptr<Transfer> transfer;
  Stream stream;
};

}  // namespace transduct::detail::comm
