#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/device/copy_stream.hpp"

namespace transduct::detail::comm {

/// Holds a user's stream for one transfer. The stream writes `reached` and waits for `released`.
/// Serial numbers only grow, so a stream that comes late still passes a fence that is in use again.
struct Fence {
  struct Words {
    std::atomic<std::uint64_t> reached;
    std::atomic<std::uint64_t> released;
  };

  Words* words = nullptr;
  std::uint64_t serial = 0;

  explicit operator bool() const { return words != nullptr; }
  bool is_reached() const { return words->reached.load() >= serial; }
};

/// The host's view of one device, shared by all communicators: fences for the users' streams, and
/// copy_streams for the queues. Streams may touch its memory at any later time, so
/// it must live as long as they do.
class DeviceContext {
 public:
  static constexpr std::size_t most_fences = 65536;
  static constexpr std::size_t most_copy_streams = 2048;

  /// Gives a copy_stream back.
  struct Return {
    DeviceContext* owner;
    void operator()(CopyStream* copy_stream) const { owner->take_back(*copy_stream); }
  };
  using BorrowedCopyStream = std::unique_ptr<CopyStream, Return>;

  explicit DeviceContext(std::unique_ptr<Accelerator> accelerator);

  /// The device_context of a CUDA device, made on first use and never destroyed.
  static DeviceContext& of(Device device);

  Accelerator& accelerator() const { return *accelerator_; }

  /// Throws if too many are in use.
  BorrowedCopyStream borrow_copy_stream();

  /// Throws if too many transfers are queued.
  Fence take_fence();
  /// Queues the write by which `stream` says that it has reached the fence.
  void arrive(const Stream& stream, Fence fence);
  /// Makes the later work of `stream` wait until the fence is released.
  void hold(const Stream& stream, Fence fence);
  /// Lets the streams that it holds go on, and takes the fence back.
  void release(Fence fence);
  /// Takes back a fence that no stream was given.
  void put_back(Fence fence);
  /// Whether some fence, of any communicator, has been taken and not released.
  bool has_queued_transfers();

 private:
  static constexpr std::size_t page_bytes = 4096;  // Memory is pinned in whole pages.
  struct alignas(page_bytes) Pinned {
    Fence::Words fences[most_fences];
    CommandBuffer command_buffers[most_copy_streams];
  };

  std::byte* on_device(const void* word) const;
  void take_back(CopyStream& copy_stream);

  std::unique_ptr<Accelerator> accelerator_;
  std::unique_ptr<Pinned> pinned_ = std::make_unique<Pinned>();
  std::byte* pinned_on_device_;

  std::mutex copy_stream_mutex_;
  std::deque<CopyStream> copy_streams_;
  std::vector<CopyStream*> idle_copy_streams_;

  std::mutex fence_mutex_;
  std::uint64_t serials_ = 0;
  std::vector<Fence::Words*> free_;
  std::vector<Fence> unreached_;  // Opened early by a failure; their streams will still write.
};

}  // namespace transduct::detail::comm
