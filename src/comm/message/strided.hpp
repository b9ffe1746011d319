#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define TRANSDUCT_COMM_ANYWHERE __host__ __device__
#else
#define TRANSDUCT_COMM_ANYWHERE
#endif

namespace transduct::detail::comm {

/// Where the words of a strided array lie. A message holds them in row-major order.
struct Strided {
  static constexpr int most_dimensions = 16;

  int word = 1;  ///< 1, 2, 4 or 8 bytes; every word is aligned.
  int dimensions = 0;
  std::int64_t extents[most_dimensions] = {};  ///< Innermost first.
  std::int64_t strides[most_dimensions] = {};  ///< In bytes.

  /// Of an array that is not empty, with strides in elements, outermost first. Merges what it can,
  /// and throws if too many dimensions remain.
  static Strided of(const void* data, int element_bytes, int dimensions,
                    const std::int64_t* extents, const std::int64_t* strides);

  bool is_contiguous() const { return dimensions == 1 && strides[0] == word; }
  /// Whether some words are one and the same, as in a broadcast array.
  bool repeats() const;

  /// The distance in bytes from the array's start to its word of this index.
  TRANSDUCT_COMM_ANYWHERE std::int64_t offset_of(std::int64_t index) const {
    std::int64_t offset = 0;
    for (int d = 0; d < dimensions; ++d) {
      offset += index % extents[d] * strides[d];
      index /= extents[d];
    }
    return offset;
  }
};

/// One piece of a message, on its way between the user's array and a staging slot.
struct Copy {
  std::byte* array;
  const Strided* layout;  ///< Null for a contiguous array.
  std::uint64_t offset;   ///< In the message. Like `bytes`, a whole number of words.
  std::size_t bytes;
  std::byte* slot;
  bool sending;  ///< Whether it goes to the slot.
};

void copy_on_host(const Copy& copy);

}  // namespace transduct::detail::comm
