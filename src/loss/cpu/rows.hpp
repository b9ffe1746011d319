// How the scores and the gradient walk the logits.
#pragma once

#include "kernels/cpu/convert.hpp"
#include "lattice/job.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// Consecutive rows of one frame: columns [u, end) of frame t of utterance b.
struct Run {
  int64_t b;
  int64_t row;
  int32_t t, u, end;
  int32_t place;                   // Of the first row among the frame's: u, unless pruned.
  int32_t cells_begin, cells_end;  // The columns outside these are padding.
};

/// The first column of [first, end) for which `holds` is false, as it is for all later ones.
template <class Predicate>
int32_t first_column_without(int32_t first, int32_t end, Predicate holds) {
  while (first < end) {
    const int32_t middle = (first + end) / 2;
    holds(middle) ? first = middle + 1 : end = middle;
  }
  return first;
}

inline Run run_of(const Job& job, int64_t b, int64_t row, int32_t t, int32_t place, int32_t rows) {
  const Lattice lattice = job.workspace.utterances[b].lattice;
  if (t >= lattice.frames) return {b, row, t, place, place + rows, place, place, place};
  const int32_t u = job.first_column(b, t) + place, end = u + rows;
  const auto within = [&](int32_t column) {
    return column < u ? u : (column < end ? column : end);
  };
  int32_t first = within(0), last = within(lattice.width());
  if (job.problem.variant.windowed) {
    first = first_column_without(first, last, [&](int32_t c) { return job.last_frame(b, c) < t; });
    last = first_column_without(first, last, [&](int32_t c) { return job.first_frame(b, c) <= t; });
  }
  return {b, row, t, u, end, place, first, last};
}

/// Calls `visit(run)` for the logits' rows [first, end).
template <class Visit>
void for_each_run(const Job& job, int64_t first, int64_t end, Visit visit) {
  int64_t row = first;
  for (int64_t b = job.owner_of(first); row < end; ++b) {
    const Utterance& utterance = job.workspace.utterances[b];
    const int64_t next = job.workspace.utterances[b + 1].first_row;
    const int64_t stop = next < end ? next : end;
    const int32_t width = job.rows_per_frame(utterance);
    int64_t t = (row - utterance.first_row) / width;
    auto place = static_cast<int32_t>((row - utterance.first_row) % width);
    for (; row < stop; ++t, place = 0) {
      const auto rows =
          static_cast<int32_t>(stop - row < width - place ? stop - row : width - place);
      // An utterance that can't be placed may own more rows than an int counts.
      visit(
          run_of(job, b, row, static_cast<int32_t>(t < max_extent ? t : max_extent), place, rows));
      row += rows;
    }
  }
}

/// Steps along a frame through the arcs' slots. They are evenly spaced, but where the levels wrap.
class SlotCursor {
 public:
  SlotCursor(const Utterance& utterance, int32_t t, int32_t u)
      : lattice_(utterance.lattice), before_wrap_(lattice_.frames - (t + u) % lattice_.frames) {
    slot_ = utterance.first_cell + int64_t{lattice_.frames - before_wrap_} * lattice_.width() + u;
  }

  /// Calls `visit(i, slot)` for the next `count` cells, and stays where it is.
  template <class Visit>
  TRANSDUCT_INLINE void for_next(int count, const Visit& visit) const {
    const int64_t step = lattice_.width() + 1;
    int64_t slot = slot_;
    for (int i = 0, wrap = before_wrap_;; wrap += lattice_.frames, slot -= lattice_.cells()) {
      for (const int end = count < wrap ? count : wrap; i < end; ++i, slot += step) visit(i, slot);
      if (i == count) return;
    }
  }

  TRANSDUCT_INLINE void advance(int count) {
    slot_ += int64_t{count} * (lattice_.width() + 1);
    for (before_wrap_ -= count; before_wrap_ <= 0; before_wrap_ += lattice_.frames) {
      slot_ -= lattice_.cells();
    }
  }

 private:
  Lattice lattice_;
  int32_t before_wrap_;
  int64_t slot_;
};

/// A frame's arcs lie in as many levels as it has cells, which no prefetcher follows. But only one
/// level is new to each frame, so that is fetched whole, a few frames ahead.
TRANSDUCT_INLINE void prefetch_arcs(const Job& job, const Utterance& utterance, const Run& run) {
  const Lattice lattice = utterance.lattice;
  const int64_t start = utterance.first_cell + lattice.level_start(run.t + run.cells_end + 2);
  for (int32_t k = 0; k < job.problem.variant.arc_count(); ++k) {
    const double* level = job.workspace.arcs(k) + start;
    for (int32_t u = run.cells_begin; u < run.cells_end + 7; u += 8)
      prefetch(level, u * int64_t{8});
  }
}

/// A row of V elements, read and written in vectors of `Real`. The last vector ends with the row,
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
inline int64_t prefetch_distance(int64_t row_stride, int64_t symbols, int64_t element_size) {
  const int64_t rows = symbols > 0 ? 4096 / (symbols * element_size) + 1 : 0;
  return (rows < abreast ? abreast : rows) * row_stride * element_size;
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
