// Reading and writing the rows of a matrix with any strides, several rows at a time.
#pragma once

#include "kernels/cpu/convert.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// The vector whose lane i is `element_at(i)`. Floats and doubles are put together in registers,
/// since a vector load right after scalar stores would stall.
template <class Element, class At>
TRANSDUCT_INLINE auto gather_lanes(const At& element_at) {
  return [&]<int... i>(std::integer_sequence<int, i...>) TRANSDUCT_INLINE_LAMBDA {
    if constexpr (std::is_floating_point_v<Element>) {
      return Vector<Element>{element_at(i)...};
    } else {
      const Element values[] = {element_at(i)...};
      return load(values);
    }
  }(std::make_integer_sequence<int, lanes<RealOf<Element>>>{});
}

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
    if (v >= 0) return gather_lanes<Value>([&](int lane) { return (*this)[v + lane]; });
    return gather_lanes<Value>([&](int lane) { return (*this)[v + lane < 0 ? 0 : v + lane]; });
  }

  [[gnu::noinline]] void scatter(int64_t v, Vector<Real> vector) const {
    Value values[count];
    store(values, vector);
    for (int64_t lane = v < 0 ? -v : 0; lane < count; ++lane) (*this)[v + lane] = values[lane];
  }
};

/// Rows that start at any offsets in a tensor.
template <class Element>
struct RowList {
  Element* base;
  const int64_t* offsets;

  TRANSDUCT_INLINE Element* operator[](int i) const { return base + offsets[i]; }
  /// The same rows, from the element that is `offset` into each.
  TRANSDUCT_INLINE RowList shifted(int64_t offset) const { return {base + offset, offsets}; }
};

/// Rows that are evenly spaced.
template <class Element>
struct EvenRows {
  Element* first;
  int64_t stride;

  TRANSDUCT_INLINE Element* operator[](int i) const { return first + i * stride; }
};

/// The first element of each of `count` rows, a row to a lane.
template <template <class> class Rows, class Element>
TRANSDUCT_INLINE auto load_column(Rows<const Element> rows, int count) {
  if (count == lanes<RealOf<Element>>)
    return gather_lanes<Element>([&](int i) { return *rows[i]; });
  Element values[lanes<RealOf<Element>>] = {};
  for (int i = 0; i < count; ++i) values[i] = *rows[i];
  return load(values);
}

/// The same as doubles.
template <class Element>
[[gnu::noinline]] Doubles read_column(RowList<const Element> rows, int count) {
  if constexpr (std::is_floating_point_v<Element>) {
    if (count == lanes<double>) {
      return [&]<int... i>(std::integer_sequence<int, i...>) {
        return __builtin_convertvector((Vector<Element, lanes<double>>{*rows[i]...}), Doubles);
      }(std::make_integer_sequence<int, lanes<double>>{});
    }
  }
  return to_doubles(load_column(rows, count), 0);
}

/// The reverse of `load_column`.
template <template <class> class Rows, class Element, class V>
TRANSDUCT_INLINE void store_column(Rows<Element> rows, int count, V vector) {
  Element values[lanes<LaneOf<V>>];
  store(values, vector);
  for (int i = 0; i < count; ++i) *rows[i] = values[i];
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
  // About what a core reads during one trip to memory. Short rows are read in bursts, a batch at a
  // time, and so need more.
  constexpr int64_t short_row = 256;
  const int64_t row_bytes = columns * element_size;
  const int64_t bytes_in_flight = row_bytes <= short_row ? 10'000 : 4096;
  const int64_t rows = columns > 0 ? bytes_in_flight / row_bytes + 1 : 0;
  return (rows < abreast ? abreast : rows) * row_stride * element_size;
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
