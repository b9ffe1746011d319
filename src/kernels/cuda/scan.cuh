#pragma once

#include "runtime/cuda/launch.cuh"

namespace transduct::detail::cuda {

/// The sum of `value` over the threads before this one; `total` gets that over all. The whole
/// block, of `threads`, calls. The order of the additions is fixed.
template <int threads, class T>
__device__ __forceinline__ T exclusive_sum(T value, T& total) {
  __shared__ T sums[threads];
  const auto thread = static_cast<int>(threadIdx.x);
  T sum = value;
  for (int distance = 1; distance < threads; distance *= 2) {
    sums[thread] = sum;
    __syncthreads();
    if (thread >= distance) sum += sums[thread - distance];
    __syncthreads();
  }
  sums[thread] = sum;
  __syncthreads();
  total = sums[threads - 1];
  __syncthreads();  // Before a later call writes.
  return sum - value;
}

}  // namespace transduct::detail::cuda
