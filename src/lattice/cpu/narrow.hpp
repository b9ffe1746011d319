// The method of any_arcs.hpp, a cell at a time, for a lattice whose levels are too short for
// vectors: one of very few labels or frames.
#pragma once

#include "lattice/cpu/two_arcs.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

inline bool is_narrow(Lattice lattice) {
  constexpr int32_t most_cells_in_level = 2;
  return lattice.width() <= most_cells_in_level || lattice.frames <= most_cells_in_level;
}

/// The arcs that exist, with what a walk needs of each.
class NarrowArcs {
 public:
  static constexpr int64_t path_end = -1, outside = -2;

  NarrowArcs(const Job& job, const Utterance& utterance) : lattice_(utterance.lattice) {
    const Variant& variant = job.problem.variant;
    for (int32_t k = 0; k < variant.arc_count(); ++k) {
      const Arc arc = variant.arc(k);
      if (!arc.exists()) continue;
      all_[count_] = {arc, variant.may_end(arc), lattice_.slot(arc.frames, arc.labels),
                      job.workspace.arcs(k) + utterance.first_cell};
      ++count_;
    }
  }

  /// Calls `visit(value, target)` for each arc that leaves cell (t, u), at `slot`. `value` is the
  /// arc's entry in its plane, and `target` is the slot that it enters, `path_end` or `outside`.
  template <class Visit>
  TRANSDUCT_INLINE void for_each(int32_t t, int32_t u, int64_t slot, const Visit& visit) const {
    const int32_t frames_left = lattice_.frames - t, labels_left = lattice_.labels - u;
    for (int k = 0; k < count_; ++k) {
      const auto& [arc, may_end, step, plane] = all_[k];
      int64_t target =
          slot + step < lattice_.cells() ? slot + step : slot + step - lattice_.cells();
      if (arc.frames >= frames_left || arc.labels > labels_left) {
        const bool ends = may_end && arc.frames == frames_left && arc.labels == labels_left;
        target = ends ? path_end : outside;
      }
      visit(plane[slot], target);
    }
  }

 private:
  struct Entry {
    Arc arc;
    bool may_end;
    int64_t step;  // From a cell's slot to that of the arc's target, modulo the lattice's cells.
    double* plane;
  };

  Lattice lattice_;
  Entry all_[2 * max_durations];
  int count_ = 0;
};

/// Calls `visit(t, u, slot)` for each cell, level by level: from the start if `step` is 1, and from
/// the end if it is -1.
template <int step, class Visit>
TRANSDUCT_INLINE void for_each_narrow_cell(Lattice lattice, const Visit& visit) {
  int32_t level = step > 0 ? 0 : lattice.levels() - 1;
  int64_t start = lattice.level_start(level);
  for (; level >= 0 && level < lattice.levels() && !stops_at(level); level += step) {
    for (int32_t u = lattice.first_column(level); u <= lattice.last_column(level); ++u) {
      visit(level - u, u, start + u);
    }
    start = step > 0 ? lattice.next_start(start) : lattice.previous_start(start);
  }
}

/// Returns the log-probability of all paths, and leaves each arc its share.
inline double sum_narrow(const Job& job, const Utterance& utterance) {
  const NarrowArcs arcs(job, utterance);
  const bool best_path = job.problem.variant.best_path;
  double* sums = job.workspace.sums + utterance.first_cell;
  for_each_narrow_cell<-1>(utterance.lattice, [&](int32_t t, int32_t u, int64_t slot) {
    double* shares[2 * max_durations];  // Of the arcs that lead to the end.
    int count = 0, winner = 0;
    double top = -infinity;
    arcs.for_each(t, u, slot, [&](double& value, int64_t target) {
      const double term = target >= 0 ? value + sums[target] : value;
      const bool counts = target != NarrowArcs::outside && term > -infinity;
      value = counts ? term : 0;
      if (!counts) return;
      winner = term > top ? count : winner;
      top = term > top ? term : top;
      shares[count] = &value;
      ++count;
    });
    sums[slot] = top;
    if (count == 0) return;
    double* const greatest = shares[winner];
    --count;
    shares[winner] = shares[count];
    double rest = 0;
    for (int k = 0; k < count; ++k) {
      *shares[k] = best_path ? 0 : __builtin_exp(*shares[k] - top);
      rest += *shares[k];
    }
    *greatest = 1 / (1 + rest);
    for (int k = 0; k < count; ++k) *shares[k] *= *greatest;
    if (rest > 0) sums[slot] += __builtin_log1p(rest);
  });
  return sums[0];
}

/// Replaces each arc's share by its posterior. `Workspace::sums` holds the occupancy so far.
inline void spread_narrow(const Job& job, const Utterance& utterance) {
  const NarrowArcs arcs(job, utterance);
  double* occupancies = job.workspace.sums + utterance.first_cell;
  for_each_narrow_cell<1>(utterance.lattice, [&](int32_t t, int32_t u, int64_t slot) {
    const double occupancy = occupancies[slot];
    arcs.for_each(t, u, slot, [&](double& value, int64_t target) {
      value *= occupancy;
      if (target >= 0) occupancies[target] += value;
    });
  });
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
