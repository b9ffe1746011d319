#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "runtime/arithmetic.hpp"

namespace transduct::detail {

/// Addresses and sizes in the allocator's pools are multiples of this.
inline constexpr std::size_t block_alignment = 256;
/// No block is larger than this: 64 TiB, which is half of a process's address space on x86-64.
inline constexpr std::size_t largest_request = std::size_t{1} << 46;

/// The distance from `address` up to a multiple of `unit`, which is a power of two.
inline std::size_t padding(const void* address, std::size_t unit) {
  return -reinterpret_cast<std::uintptr_t>(address) & (unit - 1);
}

/// A span of host or device addresses. It does not own the memory.
struct Range {
  std::byte* address = nullptr;
  std::size_t size = 0;

  std::byte* end() const { return address + size; }
  explicit operator bool() const { return size != 0; }
};

/// The pages that lie wholly within `range`.
inline Range whole_pages(Range range, std::size_t page_size) {
  const std::size_t head = std::min(padding(range.address, page_size), range.size);
  return {range.address + head, (range.size - head) / page_size * page_size};
}

}  // namespace transduct::detail
