#pragma once

#include <cstdint>

#include "comm/message/strided.hpp"

namespace transduct::detail::comm {

/// The addresses that an array occupies. The array must not be empty.
struct Footprint {
  /// `layout` is null for a contiguous array.
  Footprint(const std::byte* data, std::uint64_t bytes, const Strided* layout);

  std::uintptr_t first;  ///< The lowest and the highest address of a byte.
  std::uintptr_t last;
  const Strided* layout;
};

/// Whether two arrays have a byte in common. Interleaved arrays, such as two columns of a matrix,
/// have none. If the strides are so irregular that a million steps of search do not decide, the
/// arrays count as overlapping.
bool overlap(const Footprint& one, const Footprint& other);

}  // namespace transduct::detail::comm
