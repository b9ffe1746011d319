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

/// The lanes in 16 bytes. Shuffles are cheapest if they stay within such blocks, or move them
/// whole.
template <class V>
inline constexpr int block_lanes = 16 / sizeof(LaneOf<V>);

/// In each block, the lanes of its lower (or upper) half, from the two vectors in turn.
template <class V, bool upper>
struct ZippedLanes {
  static constexpr int of(int lane) {
    constexpr int block = block_lanes<V>;
    const int within = lane % block;
    return lane - within + within / 2 + (upper ? block / 2 : 0) + lane % 2 * lanes<LaneOf<V>>;
  }
};

/// The even (or odd) blocks of the first vector, followed by those of the second.
template <class V, bool odd>
struct UnzippedBlocks {
  static constexpr int of(int lane) {
    constexpr int block = block_lanes<V>;
    return (lane / block * 2 + (odd ? 1 : 0)) * block + lane % block;
  }
};

/// Replaces each pair of a square's vectors that are `distance` apart by its two shuffles.
template <template <class, bool> class Index, class V>
TRANSDUCT_INLINE void shuffle_pairs(V* square, int distance) {
  TRANSDUCT_UNROLL for (int i = 0; i < lanes<LaneOf<V>>; ++i) {
    if ((i & distance) != 0) continue;
    const V a = square[i], b = square[i + distance];
    square[i] = shuffle<Index<V, false>>(a, b);
    square[i + distance] = shuffle<Index<V, true>>(a, b);
  }
}

/// Transposes a square of as many vectors as there are lanes.
template <class V>
TRANSDUCT_INLINE void transpose(V* square) {
  constexpr int count = lanes<LaneOf<V>>, block = block_lanes<V>;
  if constexpr (block == 4) shuffle_pairs<ZippedLanes>(square, 2);
  shuffle_pairs<ZippedLanes>(square, 1);
  if constexpr (count >= 2 * block) shuffle_pairs<UnzippedBlocks>(square, block);
  if constexpr (count == 4 * block) shuffle_pairs<UnzippedBlocks>(square, 2 * block);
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
