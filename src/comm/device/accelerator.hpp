#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "comm/device/commands.hpp"
#include "transduct/stream.hpp"

namespace transduct::detail::comm {

/// All that send and receive need of a device back end: memory, copies and signals. CUDA implements
/// it, and so does the tests' emulated device.
///
/// Any thread may call these methods, but any call may block until the device is idle, as when
/// another thread frees memory or loads a kernel. So a transfer that has been queued must be able
/// to end without another such call.
class Accelerator {
 public:
  /// Names device memory to another process. It has the size of `cudaIpcMemHandle_t`.
  using Handle = std::array<std::byte, 64>;

  virtual ~Accelerator() = default;
  virtual Device device() const = 0;

  /// Allocates device memory, and fills in the `handle` by which another process can import it.
  virtual std::byte* allocate(std::size_t bytes, Handle& handle) = 0;
  virtual void free(std::byte* memory) noexcept = 0;
  /// Maps another process's allocation. Throws unless it has at least `bytes`.
  virtual std::byte* import(const Handle& handle, std::size_t bytes) = 0;
  virtual void unimport(std::byte* memory) noexcept = 0;
  /// Lets the device reach host memory, at the address returned.
  virtual std::byte* pin(void* memory, std::size_t bytes) = 0;
  virtual void unpin(void* memory) noexcept = 0;

  /// Makes a private stream, which lasts as long as the process.
  virtual Stream make_copy_stream() = 0;
  /// Queues a kernel that follows the host's commands for one message, until the message is copied
  /// or the host has ended it.
  virtual void copy(const Stream& stream, const CopyJob& job) = 0;
  /// Returns the stream after whose work a blocking call starts.
  virtual const Stream& default_stream() const = 0;
  /// Throws if work queued on `stream` now would not simply run, as in graph capture.
  virtual void check_stream(const Stream& stream) const = 0;

  /// Queues a store to a pinned word, after which the stream's earlier writes are visible.
  virtual void signal(const Stream& stream, std::byte* word, std::uint64_t value) = 0;
  /// Makes the stream's later work wait until a pinned word is at least `value`.
  virtual void await(const Stream& stream, std::byte* word, std::uint64_t value) = 0;
};

/// Makes the accelerator of a CUDA device that `check_device` has accepted.
std::unique_ptr<Accelerator> make_cuda_accelerator(int index);

}  // namespace transduct::detail::comm
