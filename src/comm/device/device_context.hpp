#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/device/copy_stream.hpp"

namespace transduct::detail::comm {

/// Ties one transfer to a user's device stream, by two words of pinned memory. The stream writes
/// `serial` to `reached` when its earlier work has ended, and then waits until the host writes
/// `serial` to `released`. The words are reused, but serial numbers only grow, so a stream that
/// comes late still passes.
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

/// What all communicators share of one device: a pool of fences for users' streams, and a pool of
/// CopyStreams for the queues. A stream may touch the pinned memory of these at any later time, so
/// the context must outlive all streams.
class DeviceContext {
 public:
  static constexpr std::size_t most_fences = 65536;
  static constexpr std::size_t most_copy_streams = 2048;

  /// The deleter that gives a CopyStream back to the pool.
  struct Return {
    DeviceContext* owner;
    void operator()(CopyStream* copy_stream) const { owner->take_back(*copy_stream); }
  };
  using BorrowedCopyStream = std::unique_ptr<CopyStream, Return>;

  explicit DeviceContext(std::unique_ptr<Accelerator> accelerator);

  /// Returns the context of a CUDA device, which is made on first use and never destroyed.
  static DeviceContext& of(Device device);

  Accelerator& accelerator() const { return *accelerator_; }

  /// Takes a CopyStream from the pool. Throws if too many are in use.
  BorrowedCopyStream borrow_copy_stream();

  /// Takes a fence from the pool. Throws if too many transfers are queued.
  Fence take_fence();
  /// Queues the write by which `stream` says that it has reached the fence.
  void arrive(const Stream& stream, Fence fence);
  /// Makes the later work of `stream` wait until the fence is released.
  void hold(const Stream& stream, Fence fence);
  /// Lets the streams that wait at the fence go on, and takes the fence back.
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
  // Fences that a failure released before their streams reached them. Those streams will still
  // write to the words, so the fences can't be reused yet.
  std::vector<Fence> unreached_;
};

}  // namespace transduct::detail::comm
