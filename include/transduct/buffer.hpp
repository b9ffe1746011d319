// Owners of an Allocator's memory. The allocator must outlive them.
#pragma once

#include <memory_resource>

#include "transduct/allocator.hpp"

namespace transduct {

namespace detail {
class BlocksByAddress;
}

/// One stream's reference to a block, released in that stream's order on destruction.
class TRANSDUCT_API Buffer {
 public:
  Buffer() = default;
  Buffer(Allocator& allocator, std::size_t nbytes, Stream stream = {});
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

  void* data() const { return block_.ptr; }
  std::size_t size() const { return block_.nbytes; }
  const Stream& stream() const { return stream_; }

  /// A reference to the same memory for `stream`, as `Allocator::share` gives. `stream` waits for
  /// the allocation, but not for writes to the memory.
  [[nodiscard]] Buffer share(Stream stream) const;
  /// Releases the reference now.
  void reset() { *this = Buffer(); }

 private:
  Allocator* allocator_ = nullptr;
  Block block_;
  Stream stream_;
};

/// Allocates and releases on one stream. A container that the host touches needs the null stream.
/// Exhaustion throws `std::bad_alloc`. Thread-safe.
class TRANSDUCT_API MemoryResource final : public std::pmr::memory_resource {
 public:
  explicit MemoryResource(Allocator& allocator = default_allocator(), Stream stream = {});
  /// Releases what is still allocated through it.
  ~MemoryResource() override;

 private:
  void* do_allocate(std::size_t nbytes, std::size_t alignment) override;
  void do_deallocate(void* ptr, std::size_t nbytes, std::size_t alignment) override;
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  Allocator& allocator_;
  Stream stream_;
  std::unique_ptr<detail::BlocksByAddress> blocks_;
};

}  // namespace transduct
