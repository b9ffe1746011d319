#pragma once

#include <cstdint>

#include "comm/message/strided.hpp"

namespace transduct::detail::comm {

/// The memory of an array that is not empty.
struct Footprint {
  /// `layout` is null for a contiguous array.
  Footprint(const std::byte* data, std::uint64_t bytes, const Strided* layout);

  std::uintptr_t first;  ///< The lowest and the highest address of a byte.
  std::uintptr_t last;
  const Strided* layout;
};

/// Whether two arrays have a byte in common. Interleaved ones, such as two columns of a matrix,
/// have none. Strides so irregular that a million steps of search don't decide count as overlap.
bool overlap(const Footprint& one, const Footprint& other);

}  // namespace transduct::detail::comm
