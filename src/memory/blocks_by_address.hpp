#pragma once

#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "transduct/allocator.hpp"

namespace transduct::detail {

/// Finds a block from its address, for interfaces that hand back only a pointer, such as the hooks
/// of PyTorch and CuPy. Any thread may call it.
class BlocksByAddress {
 public:
  BlocksByAddress() = default;
  /// Releases the blocks that are still live.
  ~BlocksByAddress();
  BlocksByAddress(const BlocksByAddress&) = delete;
  BlocksByAddress& operator=(const BlocksByAddress&) = delete;

  /// Returns an address that is never null, even for 0 bytes. `alignment` is a power of two.
  void* allocate(Allocator& allocator, std::size_t nbytes, const Stream& stream,
                 std::size_t alignment = 1);
  /// The device of the block at `address`, if there is such a block.
  std::optional<Device> device_of(void* address);
  /// Notes that `stream` uses the block. The block is then not reused before the work that is
  /// queued on `stream` at the time of `release`. This adds no wait: the caller orders the streams.
  void use_on(void* address, const Stream& stream);
  /// Releases the block on every stream that has used it.
  void release(void* address);

 private:
  struct Entry {
    Allocator* allocator;
    Block block;
    Stream birth;                     // The stream that allocated the block.
    std::vector<Stream> others = {};  // The streams of `use_on`, each with one reference.

    void release() const;
  };

  std::mutex mutex_;
  std::unordered_map<void*, Entry> entries_;
};

}  // namespace transduct::detail
