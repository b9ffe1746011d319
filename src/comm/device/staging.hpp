#pragma once

#include <atomic>
#include <memory>

#include "comm/device/device_context.hpp"
#include "comm/status/health.hpp"

namespace transduct::detail::comm {

/// Lies in a channel's shared memory, and decides which of the two ranks allocates their device
/// staging.
///
/// Allocating or mapping device memory may wait for a stream that is waiting at a fence. So the
/// first rank to call allocates for both directions, and the second maps that memory. Each does so
/// within its own call, before its stream waits, and without waiting for the other rank to call.
struct StagingClaim {
  enum : std::uint32_t { unclaimed, allocating, offered, withdrawn };

  std::atomic<std::uint32_t> state;
  std::atomic<std::uint32_t> imported;
  Accelerator::Handle handle;
};

/// The memory that a device copies a channel's chunks to and from.
class Staging {
 public:
  /// Returns device memory that both ranks map, or null while the peer is still allocating it.
  /// `segment` starts with a StagingClaim.
  static std::unique_ptr<Staging> share(DeviceContext& device,
                                        std::shared_ptr<SharedMemory> segment, std::size_t bytes,
                                        const Health& health);
  /// Returns the host segment itself, pinned so that the device can copy to and from it.
  static std::unique_ptr<Staging> pin(DeviceContext& device, std::shared_ptr<SharedMemory> segment);

  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  std::byte* data() const { return data_; }
  /// Whether this rank allocated the memory.
  bool is_lent() const { return kind_ == Kind::lent; }

 private:
  enum class Kind { none, pinned, lent, borrowed };

  Staging(DeviceContext& device, std::shared_ptr<SharedMemory> segment)
      : accelerator_(device.accelerator()), segment_(std::move(segment)) {}

  void lend(std::size_t bytes);
  void borrow(std::size_t bytes);

  Accelerator& accelerator_;
  std::shared_ptr<SharedMemory> segment_;
  const Health* health_ = nullptr;
  Kind kind_ = Kind::none;
  std::byte* data_ = nullptr;
};

}  // namespace transduct::detail::comm
