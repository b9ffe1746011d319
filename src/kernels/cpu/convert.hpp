// Loads and stores that convert between a tensor's element type and its real type.
#pragma once

#include "kernels/cpu/vector.hpp"
#include "kernels/elements.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

using Halves = Vector<std::uint16_t, lanes<float>>;

TRANSDUCT_INLINE Words widen(Halves halves) {
#if defined(TRANSDUCT_ISA_avx512)
  return reinterpret<Words>(_mm512_cvtepu16_epi32(reinterpret<__m256i>(halves)));
#elif defined(TRANSDUCT_ISA_avx2)
  return reinterpret<Words>(_mm256_cvtepu16_epi32(reinterpret<__m128i>(halves)));
#elif defined(TRANSDUCT_ISA_neon)
  return vmovl_u16(halves);
#else
  return __builtin_convertvector(halves, Words);
#endif
}

/// Of words below 2^16.
TRANSDUCT_INLINE Halves narrow(Words words) {
#if defined(TRANSDUCT_ISA_avx2)
  const auto both = reinterpret<__m256i>(words);
  return reinterpret<Halves>(
      _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return __builtin_convertvector(words, Halves);
#endif
}

/// The half of `values` that starts at `lane`.
TRANSDUCT_INLINE Doubles to_doubles(Floats values, int lane) {
  const auto half =
      load_bytes<Vector<float, lanes<double>>>(reinterpret_cast<const float*>(&values) + lane);
#if defined(TRANSDUCT_ISA_avx512)
  return _mm512_cvtps_pd(half);
#elif defined(TRANSDUCT_ISA_avx2)
  return _mm256_cvtps_pd(half);
#else
  return __builtin_convertvector(half, Doubles);
#endif
}

TRANSDUCT_INLINE Doubles to_doubles(Doubles values, int /*lane*/) { return values; }

TRANSDUCT_INLINE Floats load(const float* address) { return load_bytes<Floats>(address); }
TRANSDUCT_INLINE Doubles load(const double* address) { return load_bytes<Doubles>(address); }

TRANSDUCT_INLINE Floats load(const BFloat16* address) {
  return reinterpret<Floats>(widen(load_bytes<Halves>(address)) << 16);
}

TRANSDUCT_INLINE Floats load(const Float16* address) {
#if defined(TRANSDUCT_ISA_avx512)
  return _mm512_cvtph_ps(load_bytes<__m256i>(address));
#elif defined(TRANSDUCT_ISA_avx2)
  return _mm256_cvtph_ps(load_bytes<__m128i>(address));
#elif defined(TRANSDUCT_ISA_neon)
  return vcvt_f32_f16(load_bytes<float16x4_t>(address));
#else
  const Words bits = widen(load_bytes<Halves>(address));
  const auto size = reinterpret<Vector<int32_t>>(bits & 0x7FFFU);
  const auto normal = reinterpret<Floats>((size << 13) + ((127 - 15) << 23));
  const auto special = reinterpret<Floats>((size << 13) | 0x7F800000);
  const Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-24F;
  const Floats magnitude = size < 0x0400 ? subnormal : (size < 0x7C00 ? normal : special);
  return reinterpret<Floats>(reinterpret<Words>(magnitude) | ((bits & 0x8000U) << 16));
#endif
}

/// The first `count` of some integers, as reals.
template <class Real>
TRANSDUCT_INLINE Vector<Real> load_as(const int32_t* address, int count) {
  const auto integers = load_first(address, count);
  return __builtin_convertvector(load_bytes<Vector<int32_t, lanes<Real>>>(&integers), Vector<Real>);
}

TRANSDUCT_INLINE void store(float* address, Floats values) { store_bytes(address, values); }
TRANSDUCT_INLINE void store(double* address, Doubles values) { store_bytes(address, values); }

TRANSDUCT_INLINE void store(float* address, Doubles values) {
  store_bytes(address, __builtin_convertvector(values, Vector<float, lanes<double>>));
}

/// Rounds to nearest, ties to even. A NaN must have its low 16 bits clear, as computed ones do.
TRANSDUCT_INLINE void store(BFloat16* address, Floats values) {
  const auto bits = reinterpret<Words>(values);
  store_bytes(address, narrow((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16));
}

/// Rounds to nearest, ties to even, keeps subnormals and overflows to inf.
TRANSDUCT_INLINE void store(Float16* address, Floats values) {
#if defined(TRANSDUCT_ISA_avx512)
  store_bytes(address, _mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(TRANSDUCT_ISA_avx2)
  store_bytes(address, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(TRANSDUCT_ISA_neon)
  store_bytes(address, vcvt_f16_f32(values));
#else
  const Words sign = (reinterpret<Words>(values) >> 16) & 0x8000U;
  const Words size = reinterpret<Words>(values) & 0x7FFFFFFFU;
  const auto magnitude = reinterpret<Floats>(size);
  const Words normal = (size - ((127U - 15U) << 23) + 0xFFFU + ((size >> 13) & 1U)) >> 13;
  // Floats just above 0.5 are 2^-24 apart, as are subnormal halves.
  const Words subnormal = reinterpret<Words>(magnitude + 0.5F) & 0xFFFFU;
  const Words special = magnitude >= 0x1p16F ? splat(0x7C00U) : splat(0x7E00U);
  const Words bits = magnitude < 0x1p-14F ? subnormal : (magnitude < 0x1p16F ? normal : special);
  store_bytes(address, narrow(bits | sign));
#endif
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
