// From the arcs' scores to their posteriors, for the usual lattice of a blank and a label arc.
//
// Two sweeps sum the paths in the log domain, from the start and from the end, as far as the
// middle level. Each sum has two terms, and each term's share of it replaces that arc's score.
// The middle level's occupancy then spreads outward along the shares, by multiplication alone.
// So every cell costs one exp and one log1p, and no large numbers are ever subtracted.
#pragma once

#include "kernels/cpu/convert.hpp"
#include "kernels/cpu/math.hpp"
#include "lattice/job.hpp"
#include "runtime/observation.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// Whether a walk over a lattice's levels should end early, because the call was cancelled.
TRANSDUCT_INLINE bool stops_at(int32_t level) {
  constexpr int32_t levels_between_looks = 64;  // So that looking costs a narrow lattice nothing.
  return level % levels_between_looks == levels_between_looks - 1 && should_stop();
}

/// One level's arcs, indexed by column.
struct Level {
  double* blank;
  double* label;
  int32_t first, last;
};

/// Calls `visit(level)` for `count` levels from `level` on, in steps of +1 or -1.
template <int step, class Visit>
TRANSDUCT_INLINE void for_each_level(const Job& job, int64_t b, int32_t level, int32_t count,
                                     const Visit& visit) {
  const Lattice lattice = job.workspace.utterances[b].lattice;
  const int64_t base = job.workspace.utterances[b].first_cell;
  double* blank = job.workspace.arcs(0) + base;
  double* label = job.workspace.arcs(1) + base;
  int64_t start = lattice.level_start(level);
  for (const int32_t end = level + step * count; level != end && !stops_at(level); level += step) {
    visit(Level{blank + start, label + start, lattice.first_column(level),
                lattice.last_column(level)});
    start = step > 0 ? lattice.next_start(start) : lattice.previous_start(start);
  }
}

/// Calls `visit(u, lanes)` for the vectors of columns [first, end), in the order of `step`.
template <int step, class Visit>
TRANSDUCT_INLINE void for_each_vector(int32_t first, int32_t end, const Visit& visit) {
  constexpr int count = lanes<double>;
  while (end - first >= count) {
    if constexpr (step > 0) {
      visit(first, count);
      first += count;
    } else {
      end -= count;
      visit(end, count);
    }
  }
  if (first < end) visit(first, end - first);
}

/// For `count` lanes: total = log(exp(*blank + *after_blank) + exp(*label + *after_label)), and
/// each arc is replaced by its term's share.
TRANSDUCT_INLINE void merge(double* blank, const double* after_blank, double* label,
                            const double* after_label, double* total, int count) {
  const Doubles x = load_first(blank, count) + load_first(after_blank, count);
  const Doubles y = load_first(label, count) + load_first(after_label, count);
  const auto blank_wins = x > y;
  const Doubles larger = blank_wins ? x : y, smaller = blank_wins ? y : x;
  // Two terms of -inf differ by NaN, which the comparison turns into a ratio of 0.
  constexpr double underflow = -1000;  // Any number whose exp is 0 in a double.
  const Doubles ratio = exp(smaller - larger > underflow ? smaller - larger : splat(underflow));
  // One division serves both 1 / (1 + ratio) and log1p's ratio / (2 + ratio).
  const Doubles inverse = 1 / ((1 + ratio) * (2 + ratio));
  const Doubles major = (2 + ratio) * inverse, minor = ratio * major;
  store_first(total, larger + twice_atanh(ratio * (1 + ratio) * inverse), count);
  store_first(blank, blank_wins ? major : minor, count);
  store_first(label, blank_wins ? minor : major, count);
}

/// Sums the paths from (0, 0) to each cell of the middle level.
inline void sweep_early(const Job& job, int64_t b) {
  const Lattice lattice = job.workspace.utterances[b].lattice;
  double* alpha = job.workspace.wavefront(b, Half::early);
  alpha[0] = 0;
  int32_t next = 0;
  for_each_level<1>(job, b, 0, lattice.middle(), [&](Level at) {
    ++next;
    // A level's last label arc and its first blank arc either leave the lattice, with the share 0,
    // or are the only way into their cell, with the share 1.
    const bool label_stays = lattice.last_column(next) > at.last;
    const bool blank_stays = lattice.first_column(next) == at.first;
    if (label_stays) alpha[at.last + 1] = alpha[at.last] + at.label[at.last];
    at.label[at.last] = label_stays ? 1 : 0;
    for_each_vector<-1>(at.first + 1, at.last + 1, [&](int32_t u, int count) {
      merge(at.blank + u, alpha + u, at.label + u - 1, alpha + u - 1, alpha + u, count);
    });
    alpha[at.first] += at.blank[at.first];
    at.blank[at.first] = blank_stays ? 1 : 0;
  });
}

/// Sums the paths from each cell of the middle level to the end.
inline void sweep_late(const Job& job, int64_t b) {
  const Lattice lattice = job.workspace.utterances[b].lattice;
  double* beta = job.workspace.wavefront(b, Half::late);
  // Arcs that leave the lattice find a column that is still -inf.
  for (int32_t u = 0; u <= lattice.width(); ++u) beta[u] = u == lattice.labels ? 0 : -infinity;
  const int32_t levels = lattice.levels();
  for_each_level<-1>(job, b, levels - 1, levels - lattice.middle(), [&](Level at) {
    for_each_vector<1>(at.first, at.last + 1, [&](int32_t u, int count) {
      merge(at.blank + u, beta + u, at.label + u, beta + u + 1, beta + u, count);
    });
  });
}

inline void sweep(const Job& job, int64_t b, Half half) {
  if (half == Half::early) return sweep_early(job, b);
  sweep_late(job, b);
}

/// Multiplies `count` shares by their occupancy, and returns the posteriors.
TRANSDUCT_INLINE Doubles weigh(double* shares, const double* occupancy, int count) {
  const Doubles posteriors = load_first(shares, count) * load_first(occupancy, count);
  store_first(shares, posteriors, count);
  return posteriors;
}

/// Carries the occupancy from the middle level outward, and leaves each arc its posterior.
inline void spread(const Job& job, int64_t b, Half half) {
  const Lattice lattice = job.workspace.utterances[b].lattice;
  double* occupancy = job.workspace.wavefront(b, half);
  const int32_t middle = lattice.middle();
  if (half == Half::early) {  // Shares are of the cell that an arc enters.
    for_each_level<-1>(job, b, middle - 1, middle, [&](Level at) {
      for_each_vector<1>(at.first, at.last + 1, [&](int32_t u, int count) {
        const Doubles blank = weigh(at.blank + u, occupancy + u, count);
        store_first(occupancy + u, blank + weigh(at.label + u, occupancy + u + 1, count), count);
      });
    });
  } else {  // Shares are of the cell that an arc leaves.
    for_each_level<1>(job, b, middle, lattice.levels() - middle, [&](Level at) {
      at.label[at.last] *= occupancy[at.last];
      occupancy[at.last + 1] = at.label[at.last];
      for_each_vector<-1>(at.first + 1, at.last + 1, [&](int32_t u, int count) {
        const Doubles blank = weigh(at.blank + u, occupancy + u, count);
        store_first(occupancy + u, blank + weigh(at.label + u - 1, occupancy + u - 1, count),
                    count);
      });
      at.blank[at.first] *= occupancy[at.first];
      occupancy[at.first] = at.blank[at.first];
    });
  }
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
