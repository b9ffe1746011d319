#pragma once

#include "comm/device/accelerator.hpp"

namespace transduct::detail::comm {

/// The device's side of one lane: a private stream with a kernel for each queued message, and the
/// board that steers those kernels. Only `queue` calls the driver, which can block behind a stream
/// that waits for a transfer. So whoever moves the lane or watches its deadline never blocks.
class Conveyor {
 public:
  /// `board` is zeroed pinned memory, which the device has at `board_on_device`.
  Conveyor(Accelerator& accelerator, OrderBoard& board, std::byte* board_on_device)
      : accelerator_(accelerator),
        stream_(accelerator.make_copy_stream()),
        board_(board),
        board_on_device_(board_on_device) {}

  /// The number of the lane's next message. Numbers, kernels and the lane's transfers must be in
  /// one order, so the caller of this and of `queue` holds a lock.
  std::uint64_t number_message() { return ++messages_; }
  /// Queues the kernel of a message. It does not start until the message's first order or its end.
  void queue(std::uint64_t message, std::byte* array, const Strided* layout, std::uint64_t bytes,
             bool sending);

  /// Has a chunk of `message` copied. Returns its ticket, which is not 0.
  std::uint64_t order(std::uint64_t message, const Order& order);
  bool has_copied(std::uint64_t ticket) const;
  bool is_settled() const { return has_copied(read_board(board_.ordered)); }
  /// Waits for the chunks ordered so far, but only briefly: the device may have failed.
  void settle() const;
  /// Stops the kernel of `message`, or makes it return as soon as it starts.
  void end(std::uint64_t message);

 private:
  Accelerator& accelerator_;
  Stream stream_;
  OrderBoard& board_;
  std::byte* board_on_device_;
  std::uint64_t messages_ = 0;
};

}  // namespace transduct::detail::comm
