// Reading and writing the rows of a matrix with any strides, several rows at a time.
#pragma once

#include "kernels/cpu/convert.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// A row of elements, read and written in vectors of `Real`. The last vector ends with the row,
/// and so overlaps the one before it or, if the row is shorter than a vector, starts before it.
/// A `dense` row has stride 1 and at least one whole vector.
template <class Element, class Real, bool dense>
struct Row {
  using Value = std::remove_const_t<Element>;
  static constexpr int count = lanes<Real>;

  Element* data;
  int64_t stride;

  TRANSDUCT_INLINE Element& operator[](int64_t v) const { return data[dense ? v : v * stride]; }

  TRANSDUCT_INLINE Vector<Real> load_at(int64_t v) const {
    if constexpr (dense) {
      return load(data + v);
    } else {
      return gather(v);
    }
  }

  TRANSDUCT_INLINE void store_at(int64_t v, Vector<Real> values) const {
    if constexpr (dense) {
      store(data + v, values);
    } else {
      scatter(v, values);
    }
  }

 private:
  /// Lanes before the row's start repeat its first element.
  [[gnu::noinline]] Vector<Real> gather(int64_t v) const {
    Value values[count];
    for (int lane = 0; lane < count; ++lane) values[lane] = (*this)[v + lane < 0 ? 0 : v + lane];
    return load(values);
  }

  [[gnu::noinline]] void scatter(int64_t v, Vector<Real> vector) const {
    Value values[count];
    store(values, vector);
    for (int64_t lane = v < 0 ? -v : 0; lane < count; ++lane) (*this)[v + lane] = values[lane];
  }
};

/// One element of each of `rows` rows, a row to a lane.
template <class Element>
TRANSDUCT_INLINE auto load_column(const Element* first, int64_t row_stride, int rows) {
  Element values[lanes<RealOf<Element>>] = {};
  for (int i = 0; i < rows; ++i) values[i] = first[i * row_stride];
  return load(values);
}

/// One element of each of `rows` rows, as doubles.
template <class Element>
[[gnu::noinline]] Doubles read_column(const Element* first, int64_t row_stride, int rows) {
  if constexpr (std::is_floating_point_v<Element>) {
    // Built in registers, since a vector load stalls on the scalar stores of `load_column`.
    if (rows == lanes<double>) {
      return [&]<int... i>(std::integer_sequence<int, i...>) {
        return __builtin_convertvector((Vector<Element, lanes<double>>{first[i * row_stride]...}),
                                       Doubles);
      }(std::make_integer_sequence<int, lanes<double>>{});
    }
  }
  return to_doubles(load_column(first, row_stride, rows), 0);
}

/// The reverse of `load_column`.
template <class Element, class V>
TRANSDUCT_INLINE void store_column(Element* first, int64_t row_stride, int rows, V vector) {
  Element values[lanes<LaneOf<V>>];
  store(values, vector);
  for (int i = 0; i < rows; ++i) first[i * row_stride] = values[i];
}

/// Rows that a kernel works on side by side. One row's exp is a long chain of dependent
/// operations, so it takes several to fill the vector units; the registers limit how many.
#if defined(TRANSDUCT_ISA_avx512) || defined(__aarch64__)
inline constexpr int abreast = 4;
#else
inline constexpr int abreast = 2;
#endif

template <int count>
using Count = std::integral_constant<int, count>;

/// Calls `visit(i, Count<n>)` for rows [0, rows), with n = `abreast` or, for those left over, 1.
/// There are at most a vector's lanes of rows.
template <bool dense, class Real, class Visit>
TRANSDUCT_INLINE void for_rows_abreast(int rows, const Visit& visit) {
  int i = 0;
  if constexpr (dense && lanes<Real> >= abreast) {
    for (; i + abreast <= rows; i += abreast) visit(i, Count<abreast>{});
  }
  for (; i < rows; ++i) visit(i, Count<1>{});
}

/// The bytes from a row to the one that is fetched while it is worked on: whole rows, far enough
/// to cover memory's latency, and past the rows abreast of it.
inline int64_t prefetch_distance(int64_t row_stride, int64_t columns, int64_t element_size) {
  constexpr int64_t bytes_in_flight = 4096;  // About what a core reads during one trip to memory.
  const int64_t rows = columns > 0 ? bytes_in_flight / (columns * element_size) + 1 : 0;
  return (rows < abreast ? abreast : rows) * row_stride * element_size;
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
