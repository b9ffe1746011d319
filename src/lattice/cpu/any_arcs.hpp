// Stage 2 for any arcs: labels that take a frame, durations, big blanks, or the best path alone.
//
// An arc may jump several levels, so no one level is crossed by every path, and the two ends can't
// meet. One sweep sums the paths from the end and replaces each arc's score by its share of its
// cell's sum. The occupancy then spreads from the start along the shares, by multiplication alone.
#pragma once

#include "lattice/cpu/two_arcs.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// One arc of all the cells of a level. Its pointers are indexed by the column that it leaves.
struct Jump {
  double* arcs;
  double* sums;    // At the cells that it enters.
  double first;    // From columns before this one it overshoots the last frame,
  int32_t end;     // and from this one on, the last label.
  double closing;  // The column from which it ends a path, or -1.

  /// How many of `count` columns from `u` are before `end`.
  TRANSDUCT_INLINE int inside(int32_t u, int count) const {
    return end - u < count ? end - u : count;
  }
};

/// The arcs of one level, but for any that does not exist.
struct Jumps {
  Jump all[2 * max_durations];
  int count = 0;
  double* sums;  // At the level's own cells.

  TRANSDUCT_INLINE Jumps(const Job& job, const Utterance& utterance, int32_t level) {
    const Variant& variant = job.problem.variant;
    const Lattice lattice = utterance.lattice;
    const int64_t start = utterance.first_cell + lattice.level_start(level);
    sums = job.workspace.sums + start;
    for (int32_t k = 0; k < variant.arc_count(); ++k) {
      const Arc arc = variant.arc(k);
      if (!arc.exists()) continue;
      const int32_t target = level + arc.frames + arc.labels;
      const bool closes = target == lattice.levels() && variant.may_end(arc);
      all[count++] = {
          job.workspace.arcs(k) + start,
          job.workspace.sums + utterance.first_cell + lattice.level_start(target) + arc.labels,
          static_cast<double>(level + arc.frames - lattice.frames + 1),
          lattice.width() - arc.labels, closes ? lattice.labels - arc.labels : -1.0};
    }
  }
};

/// Adds to each label arc of the constrained topology the blank of the next column.
inline void pay_blanks(const Job& job, const Utterance& utterance) {
  const Lattice lattice = utterance.lattice;
  const double* blank = job.workspace.arcs(0) + utterance.first_cell;
  double* label = job.workspace.arcs(1) + utterance.first_cell;
  for (int64_t start = 0; start < lattice.cells(); start += lattice.width()) {
    const double* next = blank + lattice.next_start(start) + 1;
    for (int32_t u = 0; u < lattice.labels; ++u) label[start + u] += next[u];
  }
}

/// Sums the paths from `count` cells, and replaces their arcs by their shares.
TRANSDUCT_INLINE void merge_jumps(const Jumps& jumps, int32_t u, int count, bool best_path) {
  const Doubles columns = lane_numbers<double>() + static_cast<double>(u), none = splat(-infinity);
  Doubles terms[2 * max_durations], top = none, winner = splat(-1.0);
  for (int k = 0; k < jumps.count; ++k) {
    const Jump& jump = jumps.all[k];
    const Doubles score = load_first(jump.arcs + u, count);
    const Doubles onward = score + load_first(jump.sums + u, jump.inside(u, count));
    const auto lands = (columns >= jump.first) & (columns < static_cast<double>(jump.end));
    terms[k] = lands ? onward : (columns == jump.closing ? score : none);
    winner = terms[k] > top ? splat(static_cast<double>(k)) : winner;
    top = terms[k] > top ? terms[k] : top;
  }
  const Doubles base = winner < 0 ? Doubles{} : top;
  Doubles rest{};
  for (int k = 0; k < jumps.count; ++k) {
    const auto wins = winner == static_cast<double>(k);
    const Doubles ratio = best_path ? Doubles{} : exp(terms[k] - base);
    rest += wins ? Doubles{} : ratio;
    terms[k] = wins ? splat(1.0) : ratio;
  }
  const Doubles inverse = 1 / (1 + rest);
  for (int k = 0; k < jumps.count; ++k)
    store_first(jumps.all[k].arcs + u, terms[k] * inverse, count);
  store_first(jumps.sums + u, top + log1p(rest), count);
}

inline double sum_jumps(const Job& job, int64_t b) {
  const Variant& variant = job.problem.variant;
  const Utterance& utterance = job.workspace.utterances[b];
  const Lattice lattice = utterance.lattice;
  if (variant.label_pays_blank) pay_blanks(job, utterance);
  for (int32_t level = lattice.levels() - 1; level >= 0; --level) {
    const Jumps jumps(job, utterance, level);
    for_each_vector<1>(lattice.first_column(level), lattice.last_column(level) + 1,
                       [&](int32_t u, int count) TRANSDUCT_INLINE_LAMBDA {
                         merge_jumps(jumps, u, count, variant.best_path);
                       });
  }
  return job.workspace.sums[utterance.first_cell];
}

inline void spread_jumps(const Job& job, int64_t b) {
  const Variant& variant = job.problem.variant;
  const Utterance& utterance = job.workspace.utterances[b];
  const Lattice lattice = utterance.lattice;
  const auto clear = [&](double* plane) {
    std::memset(plane + utterance.first_cell, 0, lattice.cells() * sizeof(double));
  };
  for (int32_t k = 0; k < variant.arc_count(); ++k) {
    if (!variant.arc(k).exists()) clear(job.workspace.arcs(k));
  }
  clear(job.workspace.sums);  // It now holds the occupancy.
  job.workspace.sums[utterance.first_cell] = 1;
  for (int32_t level = 0; level < lattice.levels(); ++level) {
    const Jumps jumps(job, utterance, level);
    for_each_vector<1>(
        lattice.first_column(level), lattice.last_column(level) + 1, [&](int32_t u, int count) {
          const Doubles occupancy = load_first(jumps.sums + u, count);
          const Doubles columns = lane_numbers<double>() + static_cast<double>(u);
          for (int k = 0; k < jumps.count; ++k) {
            const Jump& jump = jumps.all[k];
            const Doubles posteriors = load_first(jump.arcs + u, count) * occupancy;
            store_first(jump.arcs + u, posteriors, count);
            const int inside = jump.inside(u, count);
            const Doubles entering = columns >= jump.first ? posteriors : Doubles{};
            store_first(jump.sums + u, load_first(jump.sums + u, inside) + entering, inside);
          }
        });
  }
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
