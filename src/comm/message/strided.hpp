#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define TRANSDUCT_COMM_ANYWHERE __host__ __device__
#else
#define TRANSDUCT_COMM_ANYWHERE
#endif

namespace transduct::detail::comm {

/// The layout of an array that may have any strides. The array is seen as *words*, which are its
/// elements or equal parts of them. A message holds the words in row-major order.
struct Strided {
  static constexpr int most_dimensions = 16;

  int word = 1;  ///< The size of a word: 1, 2, 4 or 8 bytes. Every word is aligned.
  int dimensions = 0;
  std::int64_t extents[most_dimensions] = {};  ///< The innermost dimension comes first.
  std::int64_t strides[most_dimensions] = {};  ///< The strides are in bytes.

  /// Returns the layout of an array that is not empty. Here `strides` are in elements, and the
  /// outermost dimension comes first. Dimensions that are contiguous with one another are merged,
  /// and this throws if too many remain.
  static Strided of(const void* data, int element_bytes, int dimensions,
                    const std::int64_t* extents, const std::int64_t* strides);

  bool is_contiguous() const { return dimensions == 1 && strides[0] == word; }
  /// Whether a stride is 0, as in a broadcast array, which can't take a message. Other overlaps,
  /// such as those of sliding windows, are not detected.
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
  const Strided* layout;  ///< This is null for a contiguous array.
  /// The piece's position in the message. Like `bytes`, it is a whole number of words.
  std::uint64_t offset;
  std::size_t bytes;
  std::byte* slot;
  bool sending;  ///< True to copy from the array to the slot, and false for the other way.
};

/// Makes the copy on the calling thread. The array and the slot must both be in host memory.
void copy_on_host(const Copy& copy);

}  // namespace transduct::detail::comm
