#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "transduct/allocator_stats.hpp"
#include "transduct/stream.hpp"

namespace transduct {

namespace detail {
class Policy;
}

/// A handle on allocated memory. It owns nothing, and is stale once every reference is released.
struct Block {
  void* ptr = nullptr;  ///< Aligned to 256 bytes, unless adopted. Null for zero bytes.
  std::size_t nbytes = 0;
  std::uint64_t opaque[4] = {};
};

/// Where an allocator gets its memory instead of mapping pages. No lock of the allocator is held
/// in either function, so they may release its blocks. Threads take turns at them. `release`
/// must not throw.
struct Upstream {
  /// Memory that every stream may use at once, or null if there is none.
  std::function<void*(std::size_t nbytes)> allocate;
  std::function<void(void* ptr, std::size_t nbytes)> release;
  /// If true, a thread that has waited two seconds for its turn goes ahead. That serves functions
  /// that may themselves wait for such a thread, as Python's can.
  bool is_thread_safe = false;
};

struct AllocatorOptions {
  /// The most bytes to reserve.
  std::size_t limit = std::numeric_limits<std::size_t>::max();
  Upstream upstream = {};
  /// Told of each block that is live at destruction. By default a line goes to stderr.
  std::function<void(void* ptr, std::size_t nbytes)> on_leak = {};
};

/// A stream-ordered allocator for one device. It hands memory to a stream only if every earlier
/// use is ordered before that point of the stream, or is complete. Any thread may call it.
/// The null stream stands for the host: what it is given is usable at once, and what it releases
/// is no longer in use. An error leaves the allocator and its blocks as they were.
class TRANSDUCT_API Allocator {
 public:
  explicit Allocator(Device device = Device::cpu(), AllocatorOptions options = {});
  /// Waits for its streams, then reports and reclaims the live blocks. Queued work can't wait for
  /// streams, so there a thread of its own does this.
  ~Allocator();
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;

  Device device() const;

  /// A block of at most 2^46 bytes for the later work of `stream`, which holds one reference.
  /// The call waits for pending releases only at the limit, or when the device is full.
  Block allocate(std::size_t nbytes, const Stream& stream = {});
  /// Gives `stream` a reference, and orders it after the block's allocation if it is not already.
  /// `stream` does not wait for writes to the block. For that, make it wait for an event.
  void share(const Block& block, const Stream& stream);
  /// Drops a reference of `stream`. Work that is queued there already may still use the block.
  void release(const Block& block, const Stream& stream = {});

  /// A block straight from the device pool (L1), which it returns to. The null stream holds it.
  Block allocate_direct(std::size_t nbytes);
  /// Moves a block to the device pool, so that it outlives `stream`, whose references pass to the
  /// null stream. Work that is queued there already may still use it.
  void detach(const Block& block, const Stream& stream);
  /// Makes a block of outside memory, with one reference for `stream`. Once it is released and its
  /// uses are complete, the allocator runs `deleter`, which must not throw. It does so within some
  /// call of its own, at the latest `trim` or `stats`.
  Block adopt(void* ptr, std::size_t nbytes, std::function<void()> deleter,
              const Stream& stream = {});

  /// Gives back the free memory whose uses are complete. Waits for no stream.
  void trim();

  AllocatorStats stats() const;
  /// One entry for each stream that has a pool here, in the order of their ids.
  std::vector<StreamStats> stream_stats() const;

  /// Starts anew, with records for the present memory so that they balance. The last
  /// `max_records` are kept. While it records, every call takes the global lock.
  void start_recording(std::size_t max_records = std::size_t{1} << 20);
  void stop_recording();
  std::vector<AllocatorRecord> records() const;
  /// The memory and the records, as the contents of a file for PyTorch's memory viewer.
  std::string snapshot() const;

 private:
  friend class detail::Policy;
  explicit Allocator(std::unique_ptr<detail::Policy> policy);

  std::unique_ptr<detail::Policy> policy_;
};

/// The process's own allocator for `device`, which the Python loss and the hooks use. It has no
/// limit and is never destroyed.
TRANSDUCT_API Allocator& default_allocator(Device device = Device::cpu());

}  // namespace transduct
