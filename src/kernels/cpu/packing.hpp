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
      const auto values =
          stride == 1 && rest == step
              ? load(row + i)
              : load_column(EvenRows<const Element>{rest > 0 ? row + i * stride : row, stride},
                            rest);
      if constexpr (step > lanes<Real>) {
        for (const int half : {0, lanes<Real>}) store(target + i + half, to_doubles(values, half));
      } else {
        store(target + i, values);
      }
    }
  });
}

/// `copy_row` for `rows` consecutive rows from `offset` on. A transposed tensor is read in squares,
/// along its own order.
template <class Real>
void copy_rows(const Operand& source, int64_t offset, int64_t rows, int64_t columns,
               Matrix<Real> target) {
  constexpr int count = lanes<Real>;
  int64_t whole_rows = 0;
  const int64_t whole_columns = columns / count * count;
  visit_element(source.dtype, [&]<class Element>(Element) {
    if constexpr (std::is_same_v<RealOf<Element>, Real>) {
      if (source.row_stride != 1 || source.column_stride == 1) return;
      whole_rows = rows / count * count;
      const Element* first = static_cast<const Element*>(source.data) + offset;
      for (int64_t j = 0; j < whole_columns; j += count) {
        for (int64_t i = 0; i < whole_rows; i += count) {
          Vector<Real> square[count];
          TRANSDUCT_UNROLL for (int k = 0; k < count; ++k) {
            square[k] = load(first + (j + k) * source.column_stride + i);
          }
          transpose(square);
          TRANSDUCT_UNROLL for (int k = 0; k < count; ++k) store(target.row(i + k) + j, square[k]);
        }
      }
    }
  });
  for (int64_t i = 0; i < rows; ++i) {
    const int64_t done = i < whole_rows ? whole_columns : 0;
    copy_row(source, offset + i * source.row_stride + done * source.column_stride, columns - done,
             target.row(i) + done);
  }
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

/// Rounding to 16 bits needs a NaN whose low bits are clear.
template <class V>
TRANSDUCT_INLINE V with_plain_nan(V values) {
  const auto is_number = values == values;  // NOLINT(misc-redundant-expression)
  return is_number ? values : splat(static_cast<LaneOf<V>>(not_a_number));
}

/// Rounds `count` reals into elements [offset, offset + count) of a tensor of `dtype`.
template <class Real>
[[gnu::noinline]] void write_as(DType dtype, void* target, int64_t offset, const Real* source,
                                int64_t count) {
  visit_element(dtype, [&]<class Element>(Element) {
    using Own = RealOf<Element>;
    for (int64_t i = 0; i < count; i += lanes<Own>) {
      const auto rest = static_cast<int>(count - i < lanes<Own> ? count - i : lanes<Own>);
      if constexpr (std::is_same_v<Own, Real>) {
        if (rest == lanes<Own>) {
          store(static_cast<Element*>(target) + offset + i, with_plain_nan(load(source + i)));
          continue;
        }
      }
      Own values[lanes<Own>] = {};
      for (int j = 0; j < rest; ++j) values[j] = static_cast<Own>(source[i + j]);
      store_column(EvenRows<Element>{static_cast<Element*>(target) + offset + i, 1}, rest,
                   with_plain_nan(load(values)));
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
        Element rounded[lanes<float>];
        store(rounded, with_plain_nan(load(row + i)));
        store(row + i, load(rounded));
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
