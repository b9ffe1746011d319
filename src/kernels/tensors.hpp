// Checked tensors, as plain data that kernels can take. Strides are in elements.
#pragma once

#include "kernels/elements.hpp"

namespace transduct::detail {

/// The longest axis. Every index below it is exact as a float, which the kernels rely on.
inline constexpr int64_t max_extent = int64_t{1} << 24;

/// The byte offsets of a tensor's lowest element and of the end of its highest. Equal if empty.
struct Span {
  int64_t begin, end;
};

/// A vector or matrix of int32 or int64.
struct Integers {
  const void* data;
  int64_t row_stride, column_stride;
  bool is_int64;
  bool on_host;

  TRANSDUCT_ANYWHERE int64_t at(int64_t row, int64_t column = 0) const {
    const int64_t offset = row * row_stride + column * column_stride;
    return is_int64 ? static_cast<const int64_t*>(data)[offset]
                    : static_cast<const int32_t*>(data)[offset];
  }
};

/// A batch of matrices, one matrix, or one row, in any float dtype.
struct Operand {
  const void* data;
  DType dtype;
  int64_t batch_stride, row_stride, column_stride;

  TRANSDUCT_ANYWHERE int64_t row_offset(int64_t b, int64_t row) const {
    return b * batch_stride + row * row_stride;
  }
};

}  // namespace transduct::detail
