// From scores to posteriors for any arcs: labels that take a frame, durations and big blanks. With
// the maximum in place of the sum, it finds the best path.
//
// An arc may skip several levels, so no one level is crossed by every path, and the two ends can't
// meet. One sweep sums the paths from the end and replaces each arc's score by its share of its
// cell's sum. The occupancy then spreads from the start along the shares, by multiplication alone.
#pragma once

#include "lattice/cpu/narrow.hpp"
#include "lattice/cpu/two_arcs.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// One arc of all the cells of a level. Its pointers are indexed by the column that it leaves.
struct LevelArc {
  double* arcs;
  double* sums;    // At the cells that it enters.
  double first;    // From columns before this one, the arc would land past the last frame.
  int32_t end;     // From this column on, it would land past the last label.
  double closing;  // The column from which it ends a path, or -1.

  /// How many of `count` columns from `u` are before `end`.
  TRANSDUCT_INLINE int inside(int32_t u, int count) const {
    return end - u < count ? end - u : count;
  }
};

/// All the arcs that leave one level.
struct LevelArcs {
  LevelArc all[2 * max_durations];
  int count = 0;
  double* sums;  // At the level's own cells.

  TRANSDUCT_INLINE LevelArcs(const Job& job, const Utterance& utterance, int32_t level) {
    const Variant& variant = job.problem.variant;
    const Lattice lattice = utterance.lattice;
    const int64_t start = utterance.first_cell + lattice.level_start(level);
    sums = job.workspace.sums + start;
    for (int32_t k = 0; k < variant.arc_count(); ++k) {
      const Arc arc = variant.arc(k);
      if (!arc.exists()) continue;
      const int32_t target = level + arc.frames + arc.labels;
      const bool closes = target == lattice.levels() && variant.may_end(arc);
      all[count] = {
          job.workspace.arcs(k) + start,
          job.workspace.sums + utterance.first_cell + lattice.level_start(target) + arc.labels,
          static_cast<double>(level + arc.frames - lattice.frames + 1),
          lattice.width() - arc.labels, closes ? lattice.labels - arc.labels : -1.0};
      ++count;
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
TRANSDUCT_INLINE void merge_arcs(const LevelArcs& leaving, int32_t u, int count, bool best_path) {
  const Doubles columns = lane_numbers<double>() + static_cast<double>(u), none = splat(-infinity);
  Doubles terms[2 * max_durations], top = none, winner = splat(-1.0);
  for (int k = 0; k < leaving.count; ++k) {
    const LevelArc& arc = leaving.all[k];
    const Doubles score = load_first(arc.arcs + u, count);
    const Doubles onward = score + load_first(arc.sums + u, arc.inside(u, count));
    const auto lands = (columns >= arc.first) & (columns < static_cast<double>(arc.end));
    terms[k] = lands ? onward : (columns == arc.closing ? score : none);
    winner = terms[k] > top ? splat(static_cast<double>(k)) : winner;
    top = terms[k] > top ? terms[k] : top;
  }
  if (best_path) {
    for (int k = 0; k < leaving.count; ++k) {
      const Doubles share = winner == static_cast<double>(k) ? splat(1.0) : Doubles{};
      store_first(leaving.all[k].arcs + u, share, count);
    }
    return store_first(leaving.sums + u, top, count);
  }
  const Doubles base = winner < 0 ? Doubles{} : top;
  Doubles rest{};
  for (int k = 0; k < leaving.count; ++k) {
    const auto wins = winner == static_cast<double>(k);
    const Doubles ratio = exp(terms[k] - base);
    rest += wins ? Doubles{} : ratio;
    terms[k] = wins ? splat(1.0) : ratio;
  }
  const Doubles inverse = 1 / (1 + rest);
  for (int k = 0; k < leaving.count; ++k)
    store_first(leaving.all[k].arcs + u, terms[k] * inverse, count);
  store_first(leaving.sums + u, top + log1p(rest), count);
}

/// Returns the log-probability of all paths, and leaves each arc its share.
inline double sum_any_arcs(const Job& job, int64_t b) {
  const Variant& variant = job.problem.variant;
  const Utterance& utterance = job.workspace.utterances[b];
  const Lattice lattice = utterance.lattice;
  if (variant.label_pays_blank) pay_blanks(job, utterance);
  if (is_narrow(lattice)) return sum_narrow(job, utterance);
  for (int32_t level = lattice.levels() - 1; level >= 0 && !stops_at(level); --level) {
    const LevelArcs leaving(job, utterance, level);
    for_each_vector<1>(lattice.first_column(level), lattice.last_column(level) + 1,
                       [&](int32_t u, int count) TRANSDUCT_INLINE_LAMBDA {
                         merge_arcs(leaving, u, count, variant.best_path);
                       });
  }
  return job.workspace.sums[utterance.first_cell];
}

/// Replaces each arc's share by its posterior.
inline void spread_any_arcs(const Job& job, int64_t b) {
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
  if (is_narrow(lattice)) return spread_narrow(job, utterance);
  for (int32_t level = 0; level < lattice.levels() && !stops_at(level); ++level) {
    const LevelArcs leaving(job, utterance, level);
    for_each_vector<1>(
        lattice.first_column(level), lattice.last_column(level) + 1, [&](int32_t u, int count) {
          const Doubles occupancy = load_first(leaving.sums + u, count);
          const Doubles columns = lane_numbers<double>() + static_cast<double>(u);
          for (int k = 0; k < leaving.count; ++k) {
            const LevelArc& arc = leaving.all[k];
            const Doubles posteriors = load_first(arc.arcs + u, count) * occupancy;
            store_first(arc.arcs + u, posteriors, count);
            const int inside = arc.inside(u, count);
            const Doubles entering = columns >= arc.first ? posteriors : Doubles{};
            store_first(arc.sums + u, load_first(arc.sums + u, inside) + entering, inside);
          }
        });
  }
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
