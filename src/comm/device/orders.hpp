// How the host steers a kernel that copies one message, chunk by chunk, without calling the driver.
// The kernel is queued by the call that queues the message. It learns from pinned memory where each
// chunk goes and when its slot is ready, or that it is to stop.
#pragma once

#include <cstdint>

#include "comm/message/strided.hpp"

namespace transduct::detail::comm {

/// One chunk to copy.
struct Order {
  std::byte* slot;       ///< At its address for the device.
  std::uint64_t offset;  ///< In the message.
  std::uint64_t bytes;
};

/// The pinned memory of one lane. Its messages are numbered from 1 and its chunks from 0.
struct OrderBoard {
  static constexpr std::uint64_t capacity = 32;
  /// How many groups of threads share each chunk.
  static constexpr int workers = 8;

  // The host writes these.
  std::uint64_t begun;    ///< The last message whose kernel may start.
  std::uint64_t ended;    ///< The last message whose array must no longer be touched.
  std::uint64_t ordered;  ///< How many chunks have been ordered.
  Order orders[capacity];

  std::uint64_t copied[workers];  ///< How many chunks each worker has done its share of.
};

/// The arguments of one message's kernel.
struct CopyJob {
  OrderBoard* board;  ///< At its address for the device.
  std::uint64_t message;
  std::byte* array;
  Strided layout;  ///< With no dimensions if the array is contiguous.
  std::uint64_t bytes;
  bool sending;
};

/// Reads a word of a board, and sees all that the other side wrote before it.
TRANSDUCT_COMM_ANYWHERE inline std::uint64_t read_board(const std::uint64_t& word) {
#ifdef __CUDA_ARCH__
  const std::uint64_t value = *static_cast<const volatile std::uint64_t*>(&word);
  __threadfence_system();
  return value;
#else
  return __atomic_load_n(&word, __ATOMIC_SEQ_CST);
#endif
}

/// Writes a word of a board, after all earlier writes.
TRANSDUCT_COMM_ANYWHERE inline void write_board(std::uint64_t& word, std::uint64_t value) {
#ifdef __CUDA_ARCH__
  __threadfence_system();
  *static_cast<volatile std::uint64_t*>(&word) = value;
#else
  __atomic_store_n(&word, value, __ATOMIC_SEQ_CST);
#endif
}

enum class Instruction { wait, copy, stop };

/// What the kernel of `job` does about `chunk`. For `copy`, it fills `order`.
TRANSDUCT_COMM_ANYWHERE inline Instruction instruction_for(const CopyJob& job, std::uint64_t chunk,
                                                           Order& order) {
  // A message ends before the next one's first order. So an order that is seen before the end of
  // this message is seen belongs to this message.
  const bool is_ordered = read_board(job.board->ordered) > chunk;
  if (read_board(job.board->ended) >= job.message) return Instruction::stop;
  if (!is_ordered) return Instruction::wait;
  const volatile Order& written = job.board->orders[chunk % OrderBoard::capacity];
  order = {written.slot, written.offset, written.bytes};
  return Instruction::copy;
}

}  // namespace transduct::detail::comm
