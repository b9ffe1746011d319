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

/// Writes `first`, `first + step` and so on: `count` terms, and perhaps more, up to a whole vector.
template <class T>
TRANSDUCT_INLINE void write_progression(T* target, int count, T first, T step) {
  if (count == 1) {
    *target = first;
    return;
  }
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

  /// Appends a run's cells. `note(i, n, frame, place)` is told that entries [i, i + n) are those of
  /// the run's frame `frame`, from its row `place` on. `process()` is called, and the batch is then
  /// emptied, whenever it is full and before the cells of another utterance.
  template <class Note, class Process>
  TRANSDUCT_INLINE void add(const Run& run, const Note& note, const Process& process) {
    if (run.b != b) finish(process);
    b = run.b;
    // A frame's slots are evenly spaced until they wrap round to the first row of the array that
    // `Lattice` has. Where such stretches are short, vectors would cost more than they save.
    constexpr int shortest_stretch = 4;
    if (least(run.cells_end - run.cells_begin, utterance().lattice.frames) < shortest_stretch) {
      add_stretches<true>(run, note, process);
    } else {
      add_stretches<false>(run, note, process);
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
  /// Does the work of `add`, a stretch at a time or, if `singly`, a cell at a time.
  template <bool singly, class Note, class Process>
  TRANSDUCT_INLINE void add_stretches(const Run run, const Note& note, const Process& process) {
    const Lattice lattice = utterance().lattice;
    const int64_t first_cell = utterance().first_cell;
    const int32_t* const own_labels = job_.workspace.labels_of(b);
    int32_t first_row = (run.t + run.cells_begin) % lattice.frames;
    int i = count;
    for (int32_t frame = 0; frame < run.frames; ++frame) {
      prefetch_arcs(job_, utterance(), run, run.t + frame);
      for (int32_t column = run.cells_begin, row = first_row; column < run.cells_end;) {
        const int n =
            singly ? 1 : least(least(run.cells_end - column, capacity_ - i), lattice.frames - row);
        const int64_t slot = first_cell + int64_t{row} * lattice.width() + column;
        write_progression<int64_t>(slots + i, n, slot, lattice.width() + 1);
        write_progression(t + i, n, run.t + frame, 0);
        write_progression(u + i, n, column, 1);
        if (singly) labels[i] = own_labels[column];
        for (int j = 0; !singly && j < n; j += lanes<int32_t>) {
          store_bytes(labels + i + j,
                      load_first(own_labels + column + j, least(n - j, lanes<int32_t>)));
        }
        note(i, n, frame, column - run.u);
        i += n;
        column += n;
        row = row + n == lattice.frames ? 0 : row + n;
        if (i < capacity_) continue;
        count = std::exchange(i, 0);
        process();
      }
      first_row = first_row + 1 == lattice.frames ? 0 : first_row + 1;
    }
    count = i;
  }

  static int least(int a, int b) { return a < b ? a : b; }
  /// It is false only in a banded lattice.
  bool are_adjacent(int i, int n) const { return cell(i + n - 1) - cell(i) == n - 1; }

  const Job& job_;
  int capacity_;
};

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
