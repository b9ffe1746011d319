#include "comm/device/copy_stream.hpp"

#include <sched.h>

#include <algorithm>

#include "comm/system/os.hpp"

namespace transduct::detail::comm {

void CopyStream::launch(std::uint64_t message, std::byte* array, const Strided* layout,
                        std::uint64_t bytes, bool sending) {
  accelerator_.await(stream_, buffer_on_device_ + offsetof(CommandBuffer, begun), message);
  accelerator_.copy(stream_, {reinterpret_cast<CommandBuffer*>(buffer_on_device_), message, array,
                              layout != nullptr ? *layout : Strided(), bytes, sending});
}

std::uint64_t CopyStream::submit(std::uint64_t message, const CopyCommand& command) {
  const std::uint64_t chunk = load_shared(buffer_.submitted);
  buffer_.commands[chunk % CommandBuffer::capacity] = command;
  store_shared(buffer_.submitted, chunk + 1);
  store_shared(buffer_.begun, message);
  return chunk + 1;
}

bool CopyStream::has_copied(std::uint64_t ticket) const {
  return std::ranges::all_of(
      buffer_.copied, [&](const std::uint64_t& count) { return load_shared(count) >= ticket; });
}

void CopyStream::settle() const {
  // A working device copies a ring of chunks in far less time.
  constexpr Seconds longest_wait(0.5);
  const Deadline deadline(longest_wait);
  while (!is_settled() && !deadline.passed()) sched_yield();
}

void CopyStream::end(std::uint64_t message) {
  store_shared(buffer_.ended, message);
  store_shared(buffer_.begun, message);
}

}  // namespace transduct::detail::comm
