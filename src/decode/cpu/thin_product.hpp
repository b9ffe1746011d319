// The product of a few rows and a large matrix, whose time is mostly that of reading the matrix.
// Unlike the product of tiles, it takes any number of rows, and weights in bfloat16.
#pragma once

#include <array>

#include "decode/cpu/kernels.hpp"
#include "kernels/cpu/math.hpp"
#include "kernels/cpu/product.hpp"
#include "kernels/cpu/reduce.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// sum + a * b. The instruction is named, since a compiler may fuse the plain expression for one
/// number of rows and not for another, and results would then depend on the batch.
TRANSDUCT_INLINE Floats add_product(Floats sum, Floats a, Floats b) {
#if defined(TRANSDUCT_ISA_avx512)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(TRANSDUCT_ISA_avx2)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(TRANSDUCT_ISA_neon)
  return vfmaq_f32(sum, a, b);
#else
  return sum + a * b;
#endif
}

/// Computes one strip's outputs for `rows` rows from `first_row` on, and prefetches as `ahead`
/// says.
template <int rows, class Weight>
void multiply_strip(const ThinProduct& p, int64_t strip, int64_t first_row, Lookahead ahead) {
  constexpr int count = lanes<float>, width = strip_width<float>;
  constexpr int lines = divide_up(width * sizeof(Weight), cache_line);
  const int64_t depth = p.depth, line_step = ahead.step / lines;
  const Weight* weights = static_cast<const Weight*>(p.weights) + strip * depth * width;
  const float* in = p.in + first_row * depth;
  Floats sums[rows][kernel_vectors] = {};
  for (int64_t k = 0; k < depth; ++k) {
    TRANSDUCT_UNROLL for (int line = 0; line < lines; ++line) {
      const auto* address = reinterpret_cast<const void*>(ahead.address + line * line_step);
      __builtin_prefetch(address, /*write=*/0, /*to L2=*/2);
    }
    ahead.address += ahead.step;
    Floats columns[kernel_vectors];
    TRANSDUCT_UNROLL for (int j = 0; j < kernel_vectors; ++j) {
      columns[j] = load(weights + k * width + j * count);
    }
    TRANSDUCT_UNROLL for (int i = 0; i < rows; ++i) {
      const Floats factor = splat(in[i * depth + k]);
      TRANSDUCT_UNROLL for (int j = 0; j < kernel_vectors; ++j) {
        sums[i][j] = add_product(sums[i][j], factor, columns[j]);
      }
    }
  }
  TRANSDUCT_UNROLL for (int i = 0; i < rows; ++i) {
    float* out = p.out + ((first_row + i) * p.strips + strip) * width;
    TRANSDUCT_UNROLL for (int j = 0; j < kernel_vectors; ++j) {
      store(out + j * count, sums[i][j] + load(p.bias + strip * width + j * count));
    }
  }
}

/// Stands in for a greatest value of -inf, so that subtracting it gives no NaN.
inline constexpr float lowest_float = std::numeric_limits<float>::lowest();

/// Writes one strip's `maxima` and `sums` for all rows, while its outputs are in the cache.
inline void summarise_strip(const ThinProduct& p, int64_t strip) {
  for (int64_t at = strip; at < p.rows * p.strips; at += p.strips) {
    const float* out = p.out + at * strip_width<float>;
    Floats top = splat(lowest_float), sum{};
    for (int j = 0; j < kernel_vectors; ++j) top = max(top, load(out + j * lanes<float>));
    top = reduce(top, max_vectors);
    for (int j = 0; j < kernel_vectors; ++j) sum += exp(load(out + j * lanes<float>) - top);
    p.maxima[at] = top[0];
    p.sums[at] = reduce(sum, add_vectors)[0];
  }
}

template <class Weight>
void multiply_strips(const ThinProduct& p, int64_t first, int64_t end) {
  // `kernels[n - 1]` takes n rows.
  static constexpr auto kernels = []<int... i>(std::integer_sequence<int, i...>) {
    return std::array{multiply_strip<i + 1, Weight>...};
  }(std::make_integer_sequence<int, kernel_rows>{});
  constexpr int64_t row_bytes = strip_width<float> * sizeof(Weight);
  constexpr int64_t bytes_in_flight = 4096;  // About what a core reads during one trip to memory.
  const int64_t strip_bytes = p.depth * row_bytes, passes = divide_up(p.rows, kernel_rows);
  for (int64_t strip = first; strip < end; ++strip) {
    // A pass takes up to `kernel_rows` rows through a strip. A lone pass prefetches weights just
    // ahead of itself. If there are several, the later ones find the strip in the cache, so the
    // passes share the prefetching of the next strip, which keeps memory busy.
    const auto start = reinterpret_cast<std::intptr_t>(p.weights) + strip * strip_bytes;
    Lookahead ahead{start + bytes_in_flight, row_bytes};
    if (passes > 1 && strip + 1 < end) ahead = {start + strip_bytes, divide_up(row_bytes, passes)};
    if (passes > 1 && strip + 1 == end) ahead.step = 0;  // No strip is left to prefetch.
    for (int64_t pass = 0; pass < passes; ++pass) {
      const int64_t row = p.rows * pass / passes, next = p.rows * (pass + 1) / passes;
      kernels[next - row - 1](p, strip, row, ahead);
      ahead.address += ahead.step * p.depth;
    }
    if (p.maxima != nullptr) summarise_strip(p, strip);
  }
}

inline void multiply_thin(const ThinProduct& p, int64_t first, int64_t end) {
  if (p.is_bfloat16) return multiply_strips<BFloat16>(p, first, end);
  multiply_strips<float>(p, first, end);
}

inline double log_total(const float* maxima, const float* sums, int64_t strips) {
  float top = lowest_float;
  for (int64_t i = 0; i < strips; ++i) top = maxima[i] > top ? maxima[i] : top;
  Floats total{};
  for (int64_t i = 0; i < strips; i += lanes<float>) {
    const auto own = static_cast<int>(strips - i < lanes<float> ? strips - i : lanes<float>);
    // The lanes past `own` load zeros. `min` keeps their exponential finite, so that they add 0.
    total += load_first(sums + i, own) * exp(min(Floats{}, load_first(maxima + i, own) - top));
  }
  return top + __builtin_log(reduce(total, add_vectors)[0]);
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
