// How the host steers a kernel that copies one message, chunk by chunk, without calling the driver.
// The kernel is queued by the call that queues the message. It learns from pinned memory where each
// chunk goes and when its slot is ready, or that it is to stop.
#pragma once

#include <cstdint>

#include "comm/message/strided.hpp"

namespace transduct::detail::comm {

/// One chunk to copy.
struct CopyCommand {
  std::byte* slot;       ///< At its address for the device.
  std::uint64_t offset;  ///< In the message.
  std::uint64_t bytes;
};

/// The pinned memory of one queue. Its messages are numbered from 1 and its chunks from 0.
struct CommandBuffer {
  static constexpr std::uint64_t capacity = 32;
  /// How many groups of threads share each chunk.
  static constexpr int workers = 8;

  // The host writes these.
  std::uint64_t begun;      ///< The last message whose kernel may start.
  std::uint64_t ended;      ///< The last message whose array must no longer be touched.
  std::uint64_t submitted;  ///< How many chunks have been submitted.
  CopyCommand commands[capacity];

  std::uint64_t copied[workers];  ///< How many chunks each worker has done its share of.
};

/// The arguments of one message's kernel.
struct CopyJob {
  CommandBuffer* buffer;  ///< At its address for the device.
  std::uint64_t message;
  std::byte* array;
  Strided layout;  ///< With no dimensions if the array is contiguous.
  std::uint64_t bytes;
  bool sending;
};

/// Reads a word of a buffer, and sees all that the other side wrote before it.
TRANSDUCT_COMM_ANYWHERE inline std::uint64_t load_shared(const std::uint64_t& word) {
#ifdef __CUDA_ARCH__
  const std::uint64_t value = *static_cast<const volatile std::uint64_t*>(&word);
  __threadfence_system();
  return value;
#else
  return __atomic_load_n(&word, __ATOMIC_SEQ_CST);
#endif
}

/// Writes a word of a buffer, after all earlier writes.
TRANSDUCT_COMM_ANYWHERE inline void store_shared(std::uint64_t& word, std::uint64_t value) {
#ifdef __CUDA_ARCH__
  __threadfence_system();
  *static_cast<volatile std::uint64_t*>(&word) = value;
#else
  __atomic_store_n(&word, value, __ATOMIC_SEQ_CST);
#endif
}

enum class Instruction { wait, copy, stop };

/// What the kernel of `job` does about `chunk`. For `copy`, it fills `command`.
TRANSDUCT_COMM_ANYWHERE inline Instruction instruction_for(const CopyJob& job, std::uint64_t chunk,
                                                           CopyCommand& command) {
  // A message ends before the next one's first command. So an command that is seen before the end
  // of this message is seen belongs to this message.
  const bool is_submitted = load_shared(job.buffer->submitted) > chunk;
  if (load_shared(job.buffer->ended) >= job.message) return Instruction::stop;
  if (!is_submitted) return Instruction::wait;
  const volatile CopyCommand& written = job.buffer->commands[chunk % CommandBuffer::capacity];
  command = {written.slot, written.offset, written.bytes};
  return Instruction::copy;
}

}  // namespace transduct::detail::comm
