#include "transduct/buffer.hpp"

#include <new>
#include <utility>

#include "memory/blocks_by_address.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct {
namespace {

/// The std::bad_alloc that the standard containers expect, with the allocator's message.
class Exhausted final : public std::bad_alloc {
 public:
  explicit Exhausted(Error cause) : cause_(std::move(cause)) {}
  const char* what() const noexcept override { return cause_.what(); }

 private:
  Error cause_;
};

}  // namespace

Buffer::Buffer(Allocator& allocator, std::size_t nbytes, Stream stream)
    : allocator_(&allocator),
      block_(allocator.allocate(nbytes, stream)),
      stream_(std::move(stream)) {}

Buffer::Buffer(Buffer&& other) noexcept
    : allocator_(std::exchange(other.allocator_, nullptr)),
      block_(std::exchange(other.block_, {})),
      stream_(std::move(other.stream_)) {}

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  Buffer taken(std::move(other));
  std::swap(allocator_, taken.allocator_);
  std::swap(block_, taken.block_);
  std::swap(stream_, taken.stream_);
  return *this;
}

// `release` throws for a reference that the stream does not hold, but a Buffer holds its own.
Buffer::~Buffer() {  // NOLINT(bugprone-exception-escape)
  if (allocator_ != nullptr) allocator_->release(block_, stream_);
}

Buffer Buffer::share(Stream stream) const {
  detail::require(allocator_ != nullptr, "share: the buffer is empty");
  allocator_->share(block_, stream);
  Buffer shared;
  shared.allocator_ = allocator_;
  shared.block_ = block_;
  shared.stream_ = std::move(stream);
  return shared;
}

MemoryResource::MemoryResource(Allocator& allocator, Stream stream)
    : allocator_(allocator),
      stream_(std::move(stream)),
      blocks_(std::make_unique<detail::BlocksByAddress>()) {}

MemoryResource::~MemoryResource() = default;

void* MemoryResource::do_allocate(std::size_t nbytes, std::size_t alignment) {
  try {
    return blocks_->allocate(allocator_, nbytes, stream_, alignment);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::out_of_memory) throw Exhausted(error);
    throw;
  }
}

void MemoryResource::do_deallocate(void* ptr, std::size_t, std::size_t) { blocks_->release(ptr); }

}  // namespace transduct
