// Matrix products of tiles, by a register-blocked kernel.
//
// The right factor lies in *strips*: [columns / width][depth][width], which the kernel reads in
// order. Where factors are *paired*, each 32-bit element holds two bfloat16 of adjacent depths.
#pragma once

#include "kernels/cpu/convert.hpp"
#include "runtime/instruction_set.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// The sums that the kernel keeps in registers: rows, and vectors to a row.
#if defined(TRANSDUCT_ISA_avx512) || defined(__aarch64__)
inline constexpr int kernel_rows = 8, kernel_vectors = 3;
#elif defined(TRANSDUCT_ISA_avx2)
inline constexpr int kernel_rows = 4, kernel_vectors = 3;
#else
inline constexpr int kernel_rows = 4, kernel_vectors = 2;
#endif

template <class Real>
inline constexpr int strip_width = kernel_vectors * lanes<Real>;

#if defined(TRANSDUCT_ISA_avx512)
inline constexpr bool can_pair = true;
/// Whether pairs are faster than float32 on this CPU.
/// Intel's cores that have AMX run the dot product more slowly than two multiply-adds.
inline bool pairs_are_faster() { return has_avx512_bf16() && !has_amx_bf16(); }
TRANSDUCT_INLINE Floats add_pairs(Floats sum, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // So no build needs the extension.
  return sum;
}
#else
/// The baseline pairs too, without the instruction, so that any machine can test the layout.
#if defined(TRANSDUCT_ISA_baseline)
inline constexpr bool can_pair = true;
#else
inline constexpr bool can_pair = false;
#endif
inline bool pairs_are_faster() { return can_pair; }
TRANSDUCT_INLINE Floats add_pairs(Floats sum, Words a, Words b) {
  sum += reinterpret<Floats>(a & 0xFFFF0000U) * reinterpret<Floats>(b & 0xFFFF0000U);
  return sum + reinterpret<Floats>(a << 16) * reinterpret<Floats>(b << 16);
}
#endif

template <class Real>
struct Matrix {
  Real* data;
  int64_t stride;

  Real* row(int64_t i) const { return data + i * stride; }
  Matrix from(int64_t i, int64_t column) const { return {row(i) + column, stride}; }
};

template <class Real>
struct Strips {
  Real* data;
  int64_t depth;  // The rows that a strip has room for.
  int width;

  /// Row k of the strip that starts at `column`.
  Real* at(int64_t column, int64_t k) const { return data + column * depth + k * width; }
  Strips from(int64_t column, int64_t k) const { return {at(column, k), depth, width}; }
};

/// out = start + left . right, where `rows` is a multiple of `kernel_rows`, and `columns` is a
/// multiple of `lanes<Real>`.
template <class Real>
struct Product {
  Strips<Real> right;
  Matrix<Real> start, out;  // `start` may be `out`, or one row with a stride of 0.
  int64_t rows, columns, depth;
};

/// What the kernel fetches into L2 for a later call, a little at each step.
struct Lookahead {
  std::intptr_t address, step;
};

/// `left` is row-major or, if `packed`, a strip of `kernel_rows`.
template <int vectors, bool packed, bool paired, class Real>
[[gnu::noinline]] void multiply_block(Matrix<Real> left, const Real* right, int64_t depth,
                                      Matrix<Real> start, Matrix<Real> out, Lookahead ahead) {
  constexpr int count = lanes<Real>;
  Vector<Real> sums[kernel_rows][vectors];
  TRANSDUCT_UNROLL for (int i = 0; i < kernel_rows; ++i) {
    TRANSDUCT_UNROLL for (int j = 0; j < vectors; ++j) {
      sums[i][j] = Vector<Real>{};
      __builtin_prefetch(out.row(i) + j * count, 1);
    }
  }
  const auto step = [&](int64_t k) TRANSDUCT_INLINE_LAMBDA {
    Vector<Real> columns[vectors];
    TRANSDUCT_UNROLL for (int j = 0; j < vectors; ++j) {
      columns[j] = load(right + k * strip_width<Real> + j * count);
    }
    TRANSDUCT_UNROLL for (int i = 0; i < kernel_rows; ++i) {
      const Real* factor = packed ? left.data + k * kernel_rows + i : left.row(i) + k;
      TRANSDUCT_UNROLL for (int j = 0; j < vectors; ++j) {
        if constexpr (paired) {
          sums[i][j] = add_pairs(sums[i][j], splat(load_bytes<std::uint32_t>(factor)),
                                 reinterpret<Words>(columns[j]));
        } else {
          sums[i][j] += *factor * columns[j];
        }
      }
    }
  };
  // Without unrolling, the speed of the narrowest build depends on where its loop lies in memory.
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), /*write=*/0, /*to L2=*/2);
    step(k);
    ahead.address += ahead.step;
  }
  TRANSDUCT_UNROLL for (int i = 0; i < kernel_rows; ++i) {
    TRANSDUCT_UNROLL for (int j = 0; j < vectors; ++j) {
      store(out.row(i) + j * count, load(start.row(i) + j * count) + sums[i][j]);
    }
  }
}

/// `Left` is a row-major `Matrix`, or `Strips` of `kernel_rows` that hold the left's transpose.
template <bool paired, class Left, class Real>
void multiply_as(const Left& left, const Product<Real>& product) {
  constexpr bool packed = std::is_same_v<Left, Strips<Real>>;
  constexpr int64_t width = strip_width<Real>;
  constexpr int64_t deepest =
      256;  // The depth goes in parts, so that a strip is reused from cache.
  constexpr decltype(&multiply_block<1, packed, paired, Real>) kernels[] = {
      multiply_block<1, packed, paired, Real>, multiply_block<2, packed, paired, Real>,
      multiply_block<kernel_vectors, packed, paired, Real>};
  const auto& [right, first_start, out, rows, columns, whole_depth] = product;
  const int64_t parts = divide_up(whole_depth, deepest);
  const int64_t part = divide_up(whole_depth, parts);
  // The calls on one strip fetch the whole of the next between them.
  const int64_t step = divide_up(width * int64_t{sizeof(Real)} * kernel_rows, rows);
  for (int64_t k = 0; k < whole_depth; k += part) {
    const int64_t depth = whole_depth - k < part ? whole_depth - k : part;
    const Matrix<Real> start = k == 0 ? first_start : out;
    for (int64_t j = 0; j < columns; j += width) {
      const auto kernel = kernels[(columns - j < width ? columns - j : width) / lanes<Real> - 1];
      const Real* next = j + width < columns ? right.at(j + width, k)
                                             : right.at(0, k + part < whole_depth ? k + part : 0);
      Lookahead ahead{reinterpret_cast<std::intptr_t>(next), step};
      for (int64_t i = 0; i < rows; i += kernel_rows) {
        Matrix<Real> factor{left.from(i, k).data, 0};
        if constexpr (!packed) factor.stride = left.stride;
        kernel(factor, right.at(j, k), depth, start.from(i, j), out.from(i, j), ahead);
        ahead.address += step * depth;
      }
    }
  }
}

template <class Left, class Real>
void multiply(const Left& left, const Product<Real>& product, [[maybe_unused]] bool paired) {
  if constexpr (can_pair && std::is_same_v<Real, float>) {
    if (paired) return multiply_as<true>(left, product);
  }
  multiply_as<false>(left, product);
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
