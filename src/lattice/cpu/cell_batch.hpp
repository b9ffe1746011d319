// Collects an utterance's cells from consecutive frames, so that vectors are full however few
// labels it has. A kernel takes each step for the whole batch before the next step. The vectors of
// one step don't depend on each other, which hides the latency of exp, log1p and division.
#pragma once

#include "lattice/cpu/runs.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

inline constexpr int most_cells_in_batch = 128;

/// An entry for each cell of a batch, and room for a vector that starts at the last of them.
template <class T>
using BatchArray = T[most_cells_in_batch + lanes<float>];

/// Writes `first`, `first + step` and so on: `count` terms, rounded up to whole vectors.
template <class T>
TRANSDUCT_INLINE void write_progression(T* target, int count, T first, T step) {
  Vector<T> terms = first + lane_numbers<T>() * step;
  for (int i = 0; i < count; i += lanes<T>) {
    store_bytes(target + i, terms);
    terms += step * lanes<T>;
  }
}

/// The size of a batch whose rows, of `row_bytes` each, stay in the cache from step to step.
inline int batch_capacity(int64_t row_bytes) {
  constexpr int64_t cached_bytes = 16 << 10;
  const int64_t rows = round_up(divide_up(cached_bytes, row_bytes), lanes<float>);
  return rows < most_cells_in_batch ? static_cast<int>(rows) : most_cells_in_batch;
}

/// Some cells of one utterance, in row order.
class CellBatch {
 public:
  CellBatch(const Job& job, int capacity) : job_(job), capacity_(capacity) {}

  /// Appends a run's cells. `note(i, column, n)` is told that entries [i, i + n) are those from
  /// `column` on. `process()` is called, and the batch is then emptied, whenever it is full and
  /// before the cells of another utterance.
  template <class Note, class Process>
  TRANSDUCT_INLINE void add(const Run& run, const Note& note, const Process& process) {
    if (run.b != b) finish(process);
    b = run.b;
    const Lattice lattice = utterance().lattice;
    prefetch_arcs(job_, utterance(), run);
    int32_t row = (run.t + run.cells_begin) % lattice.frames;  // Of the array that `Lattice` has.
    for (int32_t column = run.cells_begin; column < run.cells_end;) {
      // A frame's slots are evenly spaced, until they wrap round to the first row.
      const int n = least(least(run.cells_end - column, capacity_ - count), lattice.frames - row);
      const int64_t slot = utterance().first_cell + int64_t{row} * lattice.width() + column;
      write_progression<int64_t>(slots + count, n, slot, lattice.width() + 1);
      const int32_t* own_labels = job_.workspace.labels_of(b) + column;
      for (int i = 0; i < n; i += lanes<int32_t>) {
        store_bytes(t + count + i, splat(run.t));
        store_bytes(u + count + i, lane_numbers<int32_t>() + (column + i));
        store_bytes(labels + count + i, load_first(own_labels + i, least(n - i, lanes<int32_t>)));
      }
      note(count, column, n);
      count += n;
      column += n;
      row = row + n == lattice.frames ? 0 : row + n;
      if (count == capacity_) finish(process);
    }
  }

  /// Processes the cells that are left.
  template <class Process>
  TRANSDUCT_INLINE void finish(const Process& process) {
    if (count > 0) process();
    count = 0;
  }

  Utterance& utterance() const { return job_.workspace.utterances[b]; }
  /// Where entry i is in the arrays that are in row order.
  int64_t cell(int i) const { return utterance().cell(t[i], u[i]); }

  /// How many lanes of the vector of `Real` that starts at entry i have a cell.
  template <class Real>
  TRANSDUCT_INLINE int lanes_from(int i) const {
    return least(count - i, lanes<Real>);
  }

  /// A vector of the entries from i on, from an array in row order. Lanes past the end are 0.
  template <class Real>
  TRANSDUCT_INLINE Vector<Real> read(const Real* array, int i) const {
    const int n = lanes_from<Real>(i);
    if (are_adjacent(i, n)) return load_first(array + cell(i), n);
    Real values[lanes<Real>] = {};
    for (int j = 0; j < n; ++j) values[j] = array[cell(i + j)];
    return load(values);
  }

  /// The reverse of `read`.
  template <class Real>
  TRANSDUCT_INLINE void write(Real* array, int i, Vector<Real> values) const {
    const int n = lanes_from<Real>(i);
    if (are_adjacent(i, n)) return store_first(array + cell(i), values, n);
    for (int j = 0; j < n; ++j) array[cell(i + j)] = values[j];
  }

  int64_t b = 0;  // The utterance.
  int count = 0;
  alignas(cache_line) BatchArray<int32_t> t = {}, u = {};
  BatchArray<int32_t> labels = {};  // Blank in the last column.
  BatchArray<int64_t> slots = {};   // Where each cell is in the arrays that are in lattice order.

 private:
  static int least(int a, int b) { return a < b ? a : b; }
  /// It is false only in a banded lattice.
  bool are_adjacent(int i, int n) const { return cell(i + n - 1) - cell(i) == n - 1; }

  const Job& job_;
  int capacity_;
};

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
