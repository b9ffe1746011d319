// The vectors of the instruction set being compiled, on GCC and Clang vector extensions.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "runtime/cache_line.hpp"

#if defined(__x86_64__)
// GCC 12 warns of the undefined vectors that its own AVX-512 intrinsics start from.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(TRANSDUCT_ISA_neon)
#include <arm_neon.h>
#endif

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
// Instrumenting the kernels unrolled would take minutes.
#define TRANSDUCT_INLINE inline
#define TRANSDUCT_INLINE_LAMBDA
#define TRANSDUCT_UNROLL
#else
#define TRANSDUCT_INLINE [[gnu::always_inline]] inline
#define TRANSDUCT_INLINE_LAMBDA __attribute__((always_inline))
#define TRANSDUCT_UNROLL _Pragma("GCC unroll 16")
#endif

namespace transduct::detail::cpu::TRANSDUCT_ISA {

#if defined(TRANSDUCT_ISA_avx512)
inline constexpr int vector_bytes = 64;
#elif defined(TRANSDUCT_ISA_avx2)
inline constexpr int vector_bytes = 32;
#else
inline constexpr int vector_bytes = 16;
#endif

template <class T>
inline constexpr int lanes = vector_bytes / sizeof(T);

template <class T, int count>
struct VectorType {
  typedef T type __attribute__((vector_size(sizeof(T) * count)));
};

template <class T, int count = lanes<T>>
using Vector = typename VectorType<T, count>::type;

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Words = Vector<std::uint32_t>;

template <class V>
using LaneOf = std::remove_cvref_t<decltype(V{}[0])>;

template <class To, class From>
TRANSDUCT_INLINE To reinterpret(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
TRANSDUCT_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

/// 0, 1, 2, ...
template <class T>
TRANSDUCT_INLINE Vector<T> lane_numbers() {
  return []<int... lane>(std::integer_sequence<int, lane...>) {
    return Vector<T>{static_cast<T>(lane)...};
  }(std::make_integer_sequence<int, lanes<T>>{});
}

template <class V>
TRANSDUCT_INLINE V load_bytes(const void* address) {
  V vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

template <class V>
TRANSDUCT_INLINE void store_bytes(void* address, V vector) {
  std::memcpy(address, &vector, sizeof vector);
}

/// The first `count` lanes from memory and zero in the others, which are not read.
template <class T>
TRANSDUCT_INLINE Vector<T> load_first(const T* address, int count) {
  if (count == lanes<T>) return load_bytes<Vector<T>>(address);
#if defined(TRANSDUCT_ISA_avx512)
  const auto mask = static_cast<__mmask16>((1U << (count * sizeof(T) / 4)) - 1);
  return reinterpret<Vector<T>>(_mm512_maskz_loadu_ps(mask, address));
#elif defined(TRANSDUCT_ISA_avx2)
  const auto mask = reinterpret<__m256i>(lane_numbers<T>() < static_cast<T>(count));
  return reinterpret<Vector<T>>(_mm256_maskload_ps(reinterpret_cast<const float*>(address), mask));
#else
  Vector<T> vector{};
  for (int lane = 0; lane < lanes<T> - 1; ++lane) {
    if (lane < count) vector[lane] = address[lane];
  }
  return vector;
#endif
}

template <class T>
TRANSDUCT_INLINE void store_first(T* address, Vector<T> vector, int count) {
  if (count == lanes<T>) return store_bytes(address, vector);
#if defined(TRANSDUCT_ISA_avx512)
  const auto mask = static_cast<__mmask16>((1U << (count * sizeof(T) / 4)) - 1);
  _mm512_mask_storeu_ps(address, mask, reinterpret<__m512>(vector));
#elif defined(TRANSDUCT_ISA_avx2)
  const auto mask = reinterpret<__m256i>(lane_numbers<T>() < static_cast<T>(count));
  _mm256_maskstore_ps(reinterpret_cast<float*>(address), mask, reinterpret<__m256>(vector));
#else
  for (int lane = 0; lane < lanes<T> - 1; ++lane) {
    if (lane < count) address[lane] = vector[lane];
  }
#endif
}

/// NaN in `b` stays NaN. NaN in `a` may be lost.
template <class V>
TRANSDUCT_INLINE V max(V a, V b) {
#if defined(TRANSDUCT_ISA_avx512)
  if constexpr (std::is_same_v<V, Floats>) return _mm512_max_ps(a, b);
  if constexpr (std::is_same_v<V, Doubles>) return _mm512_max_pd(a, b);
#elif defined(TRANSDUCT_ISA_avx2)
  if constexpr (std::is_same_v<V, Floats>) return _mm256_max_ps(a, b);
  if constexpr (std::is_same_v<V, Doubles>) return _mm256_max_pd(a, b);
#elif defined(TRANSDUCT_ISA_neon)
  if constexpr (std::is_same_v<V, Floats>) return vmaxq_f32(a, b);
#elif defined(__x86_64__)
  if constexpr (std::is_same_v<V, Floats>) return _mm_max_ps(a, b);
#endif
  return a > b ? a : b;
}

/// NaN in `b` stays NaN. NaN in `a` may be lost.
template <class V>
TRANSDUCT_INLINE V min(V a, V b) {
#if defined(TRANSDUCT_ISA_avx512)
  if constexpr (std::is_same_v<V, Floats>) return _mm512_min_ps(a, b);
  if constexpr (std::is_same_v<V, Doubles>) return _mm512_min_pd(a, b);
#elif defined(TRANSDUCT_ISA_avx2)
  if constexpr (std::is_same_v<V, Floats>) return _mm256_min_ps(a, b);
  if constexpr (std::is_same_v<V, Doubles>) return _mm256_min_pd(a, b);
#elif defined(TRANSDUCT_ISA_neon)
  if constexpr (std::is_same_v<V, Floats>) return vminq_f32(a, b);
#elif defined(__x86_64__)
  if constexpr (std::is_same_v<V, Floats>) return _mm_min_ps(a, b);
#endif
  return a < b ? a : b;
}

TRANSDUCT_INLINE void prefetch(const void* address, std::intptr_t byte_offset) {
  const auto line = reinterpret_cast<std::intptr_t>(address) + byte_offset;  // May be past the end.
  __builtin_prefetch(reinterpret_cast<const void*>(line));
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
