#pragma once

#include <atomic>

#include "kernels/cpu/reduce.hpp"
#include "lattice/cpu/runs.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// Stores what `score_arcs` finds for `rows` consecutive cells of a frame, one to a lane of
/// doubles.
struct ArcWriter {
  const Job& job;
  int64_t first_cell;
  const SlotCursor& slots;  // At the first of the cells.
  int rows;

  TRANSDUCT_INLINE void put_arc(int32_t k, Doubles scores) const {
    double values[lanes<double>];
    store(values, scores);
    double* plane = job.workspace.arcs(k);
    slots.for_next(rows, [&](int i, int64_t slot) { plane[slot] = values[i]; });
  }

  TRANSDUCT_INLINE void put_arcs(int32_t k, Doubles blank, Doubles label) const {
    double blanks[lanes<double>], labels[lanes<double>];
    store(blanks, blank);
    store(labels, label);
    double* const first = job.workspace.arcs(k);
    double* const second = job.workspace.arcs(k + 1);
    slots.for_next(rows, [&](int i, int64_t slot) TRANSDUCT_INLINE_LAMBDA {
      first[slot] = blanks[i];
      second[slot] = labels[i];
    });
  }

  TRANSDUCT_INLINE void put_probability(int32_t j, Doubles values) const {
    store_first(job.workspace.probabilities(j) + first_cell, values, rows);
  }
};

/// Marks the utterance if any lane is NaN. Several tasks may do so at once.
TRANSDUCT_INLINE void note_not_finite(Utterance& utterance, Doubles nan_if_bad) {
  if (__builtin_isnan(reduce(nan_if_bad, add_vectors)[0])) {
    std::atomic_ref(utterance.saw_not_finite).store(1, std::memory_order_relaxed);
  }
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
