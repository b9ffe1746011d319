// Rows of the caller's tensors as reals, and tiles of reals as the products' factors.
#pragma once

#include "kernels/cpu/product.hpp"
#include "kernels/cpu/reduce.hpp"
#include "kernels/cpu/rows.hpp"
#include "kernels/tensors.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// Copies `count` elements to `target`, and zeros up to a whole vector of either type.
template <class Real>
[[gnu::noinline]] void copy_row(const Operand& source, int64_t offset, int64_t count,
                                Real* target) {
  visit_element(source.dtype, [&]<class Element>(Element) {
    constexpr int step = lanes<RealOf<Element>>;
    const Element* row = static_cast<const Element*>(source.data) + offset;
    const int64_t stride = source.column_stride;
    for (int64_t i = 0; i < round_up(count, lanes<Real>); i += step) {
      const auto rest = static_cast<int>(count - i < step ? count - i : step);
      const auto values = stride == 1 && rest == step
                              ? load(row + i)
                              : load_column(rest > 0 ? row + i * stride : row, stride, rest);
      if constexpr (step > lanes<Real>) {
        for (const int half : {0, lanes<Real>}) store(target + i + half, to_doubles(values, half));
      } else {
        store(target + i, values);
      }
    }
  });
}

/// A row where it lies, if it is of dense reals, and otherwise its copy in `buffer`.
template <class Real>
const Real* row_of(const Operand& source, int64_t offset, int64_t count, Real* buffer) {
  constexpr DType own = std::is_same_v<Real, float> ? DType::float32 : DType::float64;
  if (source.dtype == own && source.column_stride == 1) {
    return static_cast<const Real*>(source.data) + offset;
  }
  copy_row(source, offset, count, buffer);
  return buffer;
}

/// Rounds `count` reals into elements [offset, offset + count) of a tensor of `dtype`.
template <class Real>
[[gnu::noinline]] void write_as(DType dtype, void* target, int64_t offset, const Real* source,
                                int64_t count) {
  visit_element(dtype, [&]<class Element>(Element) {
    using Own = RealOf<Element>;
    for (int64_t i = 0; i < count; i += lanes<Own>) {
      const auto rest = static_cast<int>(count - i < lanes<Own> ? count - i : lanes<Own>);
      Own values[lanes<Own>] = {};
      for (int j = 0; j < rest; ++j) {
        // Rounding to 16 bits needs a NaN whose low bits are clear.
        values[j] = static_cast<Own>(__builtin_isnan(source[i + j]) ? not_a_number : source[i + j]);
      }
      store_column(static_cast<Element*>(target) + offset + i, 1, rest, load(values));
    }
  });
}

/// Rounds whole vectors to the nearest value of `dtype`. NaN stays NaN.
template <class Real>
void round_to([[maybe_unused]] DType dtype, [[maybe_unused]] Real* row,
              [[maybe_unused]] int64_t count) {
  if constexpr (std::is_same_v<Real, float>) {
    const auto round = [&]<class Element>(Element) {
      for (int64_t i = 0; i < count; i += lanes<float>) {
        const Floats values = load(row + i);
        Element rounded[lanes<float>];
        store(rounded, values);
        store(row + i,
              values == values
                  ? load(rounded)
                  : splat(static_cast<float>(not_a_number)));  // NOLINT(misc-redundant-expression)
      }
    };
    if (dtype == DType::bfloat16) round(BFloat16{});
    if (dtype == DType::float16) round(Float16{});
  }
}

/// Makes pairs of each row's first `columns` values, which are bfloat16 already, where they lie.
template <class Real>
void pair_columns([[maybe_unused]] Matrix<Real> tile, [[maybe_unused]] int64_t rows,
                  [[maybe_unused]] int64_t columns) {
  if constexpr (std::is_same_v<Real, float>) {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; j += lanes<float>) {
        store_bytes(tile.row(i) + j / 2, narrow(load_bytes<Words>(tile.row(i) + j) >> 16));
      }
    }
  }
}

/// Copies a tile to strips of `width`, with its rows as the depth. Paired rows are even in number.
template <int width, class Real>
void pack_rows(Matrix<Real> tile, int64_t rows, int64_t columns, Strips<Real> strips, bool paired) {
  constexpr int piece = width < lanes<Real> ? width : lanes<Real>;
  using Bits = Vector<std::uint32_t, piece * sizeof(Real) / 4>;
  for (int64_t j = 0; j < columns; j += width) {
    for (int64_t k = 0; k < (paired ? rows / 2 : rows); ++k) {
      TRANSDUCT_UNROLL for (int c = 0; c < width; c += piece) {
        auto bits = load_bytes<Bits>(tile.row(paired ? 2 * k : k) + j + c);
        if (paired)
          bits = bits >> 16 | (load_bytes<Bits>(tile.row(2 * k + 1) + j + c) & 0xFFFF0000U);
        store_bytes(strips.at(j, k) + c, bits);
      }
    }
  }
}

/// Copies a tile to strips, with its columns as the depth and its rows from column `first` on. That
/// and `rows` are whole vectors, and the depth is rounded up to one.
template <class Real>
void pack_columns(Matrix<Real> tile, int64_t rows, int64_t depth, Strips<Real> strips,
                  int64_t first) {
  constexpr int count = lanes<Real>;
  for (int64_t i = 0; i < rows; i += count) {
    const int64_t lane = (first + i) % strips.width;
    Real* target = strips.at(first + i - lane, 0) + lane;
    for (int64_t k = 0; k < depth; k += count) {
      Vector<Real> square[count];
      TRANSDUCT_UNROLL for (int j = 0; j < count; ++j) square[j] = load(tile.row(i + j) + k);
      transpose(square);
      TRANSDUCT_UNROLL for (int j = 0; j < count; ++j)
          store(target + (k + j) * strips.width, square[j]);
    }
  }
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
