// Between the caller's tensors, of any dtype and strides, and the scratch's padded rows.
#include "joint/cuda/operands.cuh"

namespace transduct::detail::cuda {
namespace {

__device__ __forceinline__ double read(const Operand& operand, int64_t i) {
  if (operand.dtype == DType::float32) return static_cast<const float*>(operand.data)[i];
  if (operand.dtype == DType::bfloat16)
    return to_real(static_cast<const BFloat16*>(operand.data)[i]);
  if (operand.dtype == DType::float16) return to_real(static_cast<const Float16*>(operand.data)[i]);
  return static_cast<const double*>(operand.data)[i];
}

__device__ __forceinline__ void write(DType dtype, void* target, int64_t i, double value) {
  const auto single = static_cast<float>(value);
  if (dtype == DType::float32) static_cast<float*>(target)[i] = single;
  if (dtype == DType::bfloat16) static_cast<BFloat16*>(target)[i] = from_real<BFloat16>(single);
  if (dtype == DType::float16) static_cast<Float16*>(target)[i] = from_real<Float16>(single);
  if (dtype == DType::float64) static_cast<double*>(target)[i] = value;
}

/// A warp has a row of the target. A source with no data is all zeros.
__global__ void __launch_bounds__(joint_threads) convert(const __grid_constant__ Conversion what) {
  const int64_t row = thread_in_grid() / warp_size;
  if (row >= what.target_rows) return;
  const int64_t columns = row < what.rows ? what.columns : 0;
  const int64_t from = what.row_indices && row < what.rows ? what.row_indices[row] : row;
  const int64_t start =
      what.first + what.source.row_offset(from / what.rows_per_batch, from % what.rows_per_batch);
  const double scale = what.gain ? 1 / *what.gain : 1;
#pragma unroll 4
  for (int64_t column = threadIdx.x % warp_size; column < what.target_columns;
       column += warp_size) {
    double value = column < columns ? 0 : what.padding;
    if (column < columns && what.source.data != nullptr) {
      const int64_t index = what.column_indices ? what.column_indices[column] : column;
      value = read(what.source, start + index * what.source.column_stride) * scale;
    }
    write(what.dtype, what.target, row * what.target_columns + column, value);
  }
}

}  // namespace

void launch_convert(const Conversion& what, cudaStream_t stream) {
  launch("converting a tensor", convert, divide_up(what.target_rows, joint_warps), joint_threads,
         stream, what);
}

}  // namespace transduct::detail::cuda
