#pragma once

#include <atomic>

#include "kernels/cpu/reduce.hpp"
#include "lattice/cpu/cell_batch.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// Stores what `score_arcs` finds for the entries of a batch from `first` on, one to a lane of
/// doubles.
struct ArcWriter {
  const Job& job;
  const CellBatch& batch;
  int first;

  template <class Visit>
  TRANSDUCT_INLINE void for_each_slot(const Visit& visit) const {
    const int64_t* slots = batch.slots + first;
    const int rows = batch.lanes_from<double>(first);
    if (rows == lanes<double>) {
      TRANSDUCT_UNROLL for (int i = 0; i < lanes<double>; ++i) visit(i, slots[i]);
    } else {
      for (int i = 0; i < rows; ++i) visit(i, slots[i]);
    }
  }

  TRANSDUCT_INLINE void put_arc(int32_t k, Doubles scores) const {
    double values[lanes<double>];
    store(values, scores);
    double* plane = job.workspace.arcs(k);
    for_each_slot([&](int i, int64_t slot) TRANSDUCT_INLINE_LAMBDA { plane[slot] = values[i]; });
  }

  TRANSDUCT_INLINE void put_arcs(int32_t k, Doubles blank, Doubles label) const {
    put_arc(k, blank);
    put_arc(k + 1, label);
  }

  TRANSDUCT_INLINE void put_probability(int32_t j, Doubles values) const {
    batch.write(job.workspace.probabilities(j), first, values);
  }

  /// `Job::earliness` of each cell.
  TRANSDUCT_INLINE Doubles earliness() const {
    return job.earliness(batch.b, 0) - load_as<double>(batch.t + first, lanes<int32_t>);
  }

  /// The values in the lanes that have a cell, and 0 in the others.
  TRANSDUCT_INLINE Doubles of_cells(Doubles values) const {
    return lane_numbers<double>() < static_cast<double>(batch.count - first) ? values : Doubles{};
  }
};

/// Marks the utterance if any lane is NaN. Several tasks may do so at once.
TRANSDUCT_INLINE void note_not_finite(Utterance& utterance, Doubles nan_if_bad) {
  if (__builtin_isnan(reduce(nan_if_bad, add_vectors)[0])) {
    std::atomic_ref(utterance.saw_not_finite).store(1, std::memory_order_relaxed);
  }
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
