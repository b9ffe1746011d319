#pragma once

#include "comm/device/accelerator.hpp"

namespace transduct::detail::comm {

/// Makes the device's copies for one TransferQueue. It has a private stream, with a kernel for each
/// queued message, and the CommandBuffer that steers those kernels.
///
/// Only `launch` calls the driver, which can block behind a stream that waits for a transfer. The
/// other methods only touch pinned memory, so the thread that moves the queue and watches its
/// timeout never blocks.
class CopyStream {
 public:
  /// `buffer` is zeroed pinned memory, which the device has at `buffer_on_device`.
  CopyStream(Accelerator& accelerator, CommandBuffer& buffer, std::byte* buffer_on_device)
      : accelerator_(accelerator),
        stream_(accelerator.make_copy_stream()),
        buffer_(buffer),
        buffer_on_device_(buffer_on_device) {}

  /// Returns the number of the next message. Numbers, kernels and the queue's transfers must be in
  /// one order, so the caller holds one lock across this call and `launch`.
  std::uint64_t number_message() { return ++messages_; }
  /// Queues the kernel of a message. The kernel does not start until the message's first `submit`,
  /// or its `end`.
  void launch(std::uint64_t message, std::byte* array, const Strided* layout, std::uint64_t bytes,
              bool sending);

  /// Asks the kernel of `message` to copy a chunk. Returns a ticket for `has_copied`, which is
  /// never 0.
  std::uint64_t submit(std::uint64_t message, const CopyCommand& command);
  bool has_copied(std::uint64_t ticket) const;
  bool is_settled() const { return has_copied(load_shared(buffer_.submitted)); }
  /// Waits for the chunks submitted so far, but only briefly: the device may have failed.
  void settle() const;
  /// Stops the kernel of `message`, or makes it return as soon as it starts.
  void end(std::uint64_t message);

 private:
  Accelerator& accelerator_;
  Stream stream_;
  CommandBuffer& buffer_;
  std::byte* buffer_on_device_;
  std::uint64_t messages_ = 0;
};

}  // namespace transduct::detail::comm
