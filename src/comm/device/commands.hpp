// How the host steers the kernel that copies one message, without calling the driver. The kernel is
// launched by the user's call, before any slot is ready. It then polls a CommandBuffer in pinned
// memory, where the host writes a command for each chunk once its slot is ready, or tells the
// kernel to stop.
#pragma once

#include <cstdint>

#include "comm/message/strided.hpp"

namespace transduct::detail::comm {

/// Asks the kernel to copy one chunk between the user's array and a slot.
struct CopyCommand {
  std::byte* slot;       ///< The slot's payload, at its address for the device.
  std::uint64_t offset;  ///< The chunk's position in the message, in bytes.
  std::uint64_t bytes;
};

/// The pinned memory that one TransferQueue shares with its kernels. Messages are numbered from 1,
/// and chunks from 0.
struct CommandBuffer {
  static constexpr std::uint64_t capacity = 32;
  /// How many groups of threads share each chunk.
  static constexpr int workers = 8;

  // The host writes the fields of this group.
  std::uint64_t begun;      ///< The last message whose kernel may start.
  std::uint64_t ended;      ///< The last message whose array must no longer be touched.
  std::uint64_t submitted;  ///< How many chunks have been submitted.
  CopyCommand commands[capacity];

  /// The device writes these: for each worker, how many chunks it has copied its share of.
  std::uint64_t copied[workers];
};

/// The arguments of one message's kernel.
struct CopyJob {
  CommandBuffer* buffer;  ///< The buffer's address for the device.
  std::uint64_t message;
  std::byte* array;
  Strided layout;  ///< The layout has no dimensions if the array is contiguous.
  std::uint64_t bytes;
  bool sending;
};

/// Reads a word of a CommandBuffer, and sees all that the other side wrote before that word.
TRANSDUCT_COMM_ANYWHERE inline std::uint64_t load_shared(const std::uint64_t& word) {
#ifdef __CUDA_ARCH__
  const std::uint64_t value = *static_cast<const volatile std::uint64_t*>(&word);
  __threadfence_system();
  return value;
#else
  return __atomic_load_n(&word, __ATOMIC_SEQ_CST);
#endif
}

/// Writes a word of a CommandBuffer, after all earlier writes.
TRANSDUCT_COMM_ANYWHERE inline void store_shared(std::uint64_t& word, std::uint64_t value) {
#ifdef __CUDA_ARCH__
  __threadfence_system();
  *static_cast<volatile std::uint64_t*>(&word) = value;
#else
  __atomic_store_n(&word, value, __ATOMIC_SEQ_CST);
#endif
}

enum class Instruction { wait, copy, stop };

/// Returns what the kernel of `job` is to do about `chunk`. If that is `copy`, it fills in
/// `command`.
TRANSDUCT_COMM_ANYWHERE inline Instruction instruction_for(const CopyJob& job, std::uint64_t chunk,
                                                           CopyCommand& command) {
  // The host ends a message before it submits the next message's first command. So if a command has
  // been submitted and this message has still not ended, the command is this message's.
  const bool is_submitted = load_shared(job.buffer->submitted) > chunk;
  if (load_shared(job.buffer->ended) >= job.message) return Instruction::stop;
  if (!is_submitted) return Instruction::wait;
  const volatile CopyCommand& written = job.buffer->commands[chunk % CommandBuffer::capacity];
  command = {written.slot, written.offset, written.bytes};
  return Instruction::copy;
}

}  // namespace transduct::detail::comm
