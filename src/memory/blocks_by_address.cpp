#include "memory/blocks_by_address.hpp"

#include "memory/policy.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail {

void BlocksByAddress::Entry::release() const {
  for (const Stream& stream : others) allocator->release(block, stream);
  allocator->release(block, birth);
}

BlocksByAddress::~BlocksByAddress() {  // NOLINT(bugprone-exception-escape): the references are our
                                       // own.
  for (const auto& [address, entry] : entries_) entry.release();
}

void* BlocksByAddress::allocate(Allocator& allocator, std::size_t nbytes, const Stream& stream,
                                std::size_t alignment) {
  const std::size_t slack = alignment > block_alignment ? alignment - block_alignment : 0;
  // If the sum wraps around, `nbytes` is the larger, and the allocator refuses it as too big.
  const std::size_t padded = std::max({nbytes, std::max<std::size_t>(nbytes, 1) + slack});
  const Block block = allocator.allocate(padded, stream);
  void* const address = static_cast<std::byte*>(block.ptr) + padding(block.ptr, alignment);
  const std::lock_guard lock(mutex_);
  entries_.emplace(address, Entry{&allocator, block, stream});
  return address;
}

std::optional<Device> BlocksByAddress::device_of(void* address) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(address);
  if (found == entries_.end()) return std::nullopt;
  return found->second.allocator->device();
}

void BlocksByAddress::use_on(void* address, const Stream& stream) {
  const auto same = [id = stream.id()](const Stream& other) { return other.id() == id; };
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(address);
  require(found != entries_.end(), "share: ", address, " is no live block");
  Entry& entry = found->second;
  if (same(entry.birth) || std::ranges::any_of(entry.others, same)) return;
  entry.others.push_back(stream);
  // The allocator may run a deleter that comes back here. The caller keeps the entry alive.
  lock.unlock();
  Policy::of(*entry.allocator).share_unordered(entry.block, stream);
}

void BlocksByAddress::release(void* address) {
  std::unique_lock lock(mutex_);
  const auto entry = entries_.extract(address);
  lock.unlock();
  require(!entry.empty(), "release: ", address, " is foreign, or released already");
  entry.mapped().release();
}

}  // namespace transduct::detail
