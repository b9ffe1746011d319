// Shuffles and reductions across the lanes of vectors.
#pragma once

#include "kernels/cpu/vector.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

inline constexpr auto add_vectors = [](auto a, auto b) { return a + b; };
inline constexpr auto max_vectors = [](auto a, auto b) { return max(a, b); };

/// Lanes of the pair (a, b): lane i of the result is the pair's lane `Index::of(i)`.
template <class Index, class V>
TRANSDUCT_INLINE V shuffle(V a, V b) {
  return [&]<int... lane>(std::integer_sequence<int, lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Index::of(lane)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){Index::of(lane)...});
#endif
  }(std::make_integer_sequence<int, lanes<LaneOf<V>>>{});
}

template <int distance>
struct Swapped {
  static constexpr int of(int lane) { return lane ^ distance; }
};

/// The even (or odd) blocks of `size` lanes, from the first and the second vector in turn.
template <int count, int size, bool odd>
struct Interleaved {
  static constexpr int of(int lane) {
    return (lane & ~size) + (odd ? size : 0) + ((lane & size) != 0 ? count : 0);
  }
};

/// Transposes a square of as many vectors as there are lanes.
template <class V, int size = lanes<LaneOf<V>> / 2>
TRANSDUCT_INLINE void transpose(V* square) {
  constexpr int count = lanes<LaneOf<V>>;
  TRANSDUCT_UNROLL for (int i = 0; i < count; ++i) {
    if ((i & size) != 0) continue;
    const V upper = square[i], lower = square[i + size];
    square[i] = shuffle<Interleaved<count, size, false>>(upper, lower);
    square[i + size] = shuffle<Interleaved<count, size, true>>(upper, lower);
  }
  if constexpr (size > 1) transpose<V, size / 2>(square);
}

/// The reduction of a vector, in every lane.
template <class V, class Combine, int distance = lanes<LaneOf<V>> / 2>
TRANSDUCT_INLINE V reduce(V vector, Combine combine) {
  vector = combine(vector, shuffle<Swapped<distance>>(vector, vector));
  if constexpr (distance == 1) {
    return vector;
  } else {
    return reduce<V, Combine, distance / 2>(vector, combine);
  }
}

/// Whether a comparison of floats holds in some lane.
TRANSDUCT_INLINE bool any(Vector<std::int32_t> holds) {
#if defined(TRANSDUCT_ISA_avx512)
  return _mm512_movepi32_mask(reinterpret<__m512i>(holds)) != 0;
#elif defined(TRANSDUCT_ISA_avx2)
  return _mm256_movemask_ps(reinterpret<__m256>(holds)) != 0;
#else
  return reduce(holds, [](auto a, auto b) { return a | b; })[0] != 0;
#endif
}

/// Lane i of the result is the reduction of `vectors[i]`. It takes three operations a vector,
/// which is what makes short rows cheap. Every vector is combined in the same order.
template <class V, class Combine, int size = lanes<LaneOf<V>>>
TRANSDUCT_INLINE V reduce_each(const V* vectors, Combine combine) {
  if constexpr (size == 1) {
    return vectors[0];
  } else {
    constexpr int count = lanes<LaneOf<V>>, half = size / 2;
    const V a = reduce_each<V, Combine, half>(vectors, combine);
    const V b = reduce_each<V, Combine, half>(vectors + half, combine);
    return combine(shuffle<Interleaved<count, half, false>>(a, b),
                   shuffle<Interleaved<count, half, true>>(a, b));
  }
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
