// Integer arithmetic that host code and CUDA kernels share.
#pragma once

#include <cstdint>
#include <type_traits>

/// Marks a function that both the host and CUDA kernels may call. It is inlined, except where that
/// would only slow the build.
#ifdef __CUDACC__
#define TRANSDUCT_ANYWHERE __host__ __device__ __forceinline__
#elif defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define TRANSDUCT_ANYWHERE __attribute__((always_inline)) inline
#else
#define TRANSDUCT_ANYWHERE inline
#endif

namespace transduct::detail {

using std::int32_t;
using std::int64_t;

/// The 64-bit integer with the sign of `T`.
template <class T>
using Wide = std::common_type_t<T, int64_t>;

/// How many parts of `unit` it takes to hold `value`.
template <class T>
TRANSDUCT_ANYWHERE constexpr Wide<T> divide_up(T value, Wide<T> unit) {
  return (value + unit - 1) / unit;
}

/// The least multiple of `unit` that is at least `value`.
template <class T>
TRANSDUCT_ANYWHERE constexpr Wide<T> round_up(T value, Wide<T> unit) {
  return divide_up(value, unit) * unit;
}

}  // namespace transduct::detail
