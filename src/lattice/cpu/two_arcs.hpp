// From the arcs' scores to their posteriors, for the usual lattice of a blank and a label arc.
//
// Two sweeps sum the paths in the log domain, from the start and from the end, as far as the
// middle level. Each sum has two terms, and each term's share of it replaces that arc's score.
// The middle level's occupancy then spreads outward along the shares, by multiplication alone.
// So every cell costs one exp and one log1p, and no large numbers are ever subtracted.
#pragma once

#include "kernels/cpu/math.hpp"
#include "kernels/cpu/rows.hpp"
#include "lattice/cpu/kernels.hpp"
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
  int32_t number, first, last;
};

/// Goes through a lattice's levels from a given one on, in steps of +1 or -1.
template <int step>
class LevelWalk {
 public:
  LevelWalk(const Job& job, int64_t b, int32_t level)
      : lattice_(job.workspace.utterances[b].lattice),
        blank_(job.workspace.arcs(0) + job.workspace.utterances[b].first_cell),
        label_(job.workspace.arcs(1) + job.workspace.utterances[b].first_cell),
        start_(lattice_.level_start(level)),
        level_(level) {}

  TRANSDUCT_INLINE Level next() {
    const Level at{blank_ + start_, label_ + start_, level_, lattice_.first_column(level_),
                   lattice_.last_column(level_)};
    start_ = step > 0 ? lattice_.next_start(start_) : lattice_.previous_start(start_);
    level_ += step;
    return at;
  }

 private:
  Lattice lattice_;
  double *blank_, *label_;
  int64_t start_;
  int32_t level_;
};

/// Calls `early()` once for each level before the middle, and `late()` for each of the others, as
/// far as `halves` has them. Each level waits for the one before it, but the two halves don't wait
/// for each other. So they take turns, and the CPU overlaps them.
template <class Early, class Late>
TRANSDUCT_INLINE void for_each_level(Lattice lattice, LatticeHalves halves, const Early& early,
                                     const Late& late) {
  const int32_t before = halves.early ? lattice.middle() : 0;
  const int32_t after = halves.late ? lattice.levels() - lattice.middle() : 0;
  for (int32_t i = 0; (i < before || i < after) && !stops_at(i); ++i) {
    if (i < before) early();
    if (i < after) late();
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

/// `load_first` and `store_first`, but one column alone is moved as a scalar. A level reads what
/// the one before it has just written, and a load has to wait long for a masked store.
TRANSDUCT_INLINE Doubles load_columns(const double* address, int count) {
  return count == 1 ? Doubles{*address} : load_first(address, count);
}

TRANSDUCT_INLINE void store_columns(double* address, Doubles values, int count) {
  if (count != 1) return store_first(address, values, count);
  *address = values[0];
}

/// Sums of two terms, by column: total = log(exp(blank + after_blank) + exp(label + after_label)).
struct Terms {
  double* blank;
  const double* after_blank;
  double* label;
  const double* after_label;
  double* total;
};

/// Makes the sums of n vectors of columns from `u` on, of which the last has `count` columns, and
/// replaces each arc by its term's share. The vectors go side by side, to hide their latency.
template <int n>
TRANSDUCT_INLINE void merge_vectors(const Terms& terms, int32_t u, int count) {
  Doubles total[n], blank[n], label[n];
  TRANSDUCT_UNROLL for (int k = 0; k < n; ++k) {
    const int32_t at = u + k * lanes<double>, own = k < n - 1 ? lanes<double> : count;
    blank[k] = load_columns(terms.blank + at, own) + load_columns(terms.after_blank + at, own);
    label[k] = load_columns(terms.label + at, own) + load_columns(terms.after_label + at, own);
  }
  TRANSDUCT_UNROLL for (int k = 0; k < n; ++k) {
    const auto blank_wins = blank[k] > label[k];
    const Doubles larger = blank_wins ? blank[k] : label[k],
                  smaller = blank_wins ? label[k] : blank[k];
    // Two terms of -inf differ by NaN, which the comparison turns into a ratio of 0.
    constexpr double underflow = -1000;  // Any number whose exp is 0 in a double.
    const Doubles ratio = exp(smaller - larger > underflow ? smaller - larger : splat(underflow));
    // One division serves both 1 / (1 + ratio) and log1p's ratio / (2 + ratio).
    const Doubles inverse = 1 / ((1 + ratio) * (2 + ratio));
    const Doubles major = (2 + ratio) * inverse, minor = ratio * major;
    total[k] = larger + twice_atanh(ratio * (1 + ratio) * inverse);
    blank[k] = blank_wins ? major : minor;
    label[k] = blank_wins ? minor : major;
  }
  TRANSDUCT_UNROLL for (int k = 0; k < n; ++k) {
    const int32_t at = u + k * lanes<double>, own = k < n - 1 ? lanes<double> : count;
    store_columns(terms.total + at, total[k], own);
    store_columns(terms.blank + at, blank[k], own);
    store_columns(terms.label + at, label[k], own);
  }
}

/// Makes the sums of columns [first, end), in the order of `step`, up to n vectors at a time.
template <int step, int n = abreast>
TRANSDUCT_INLINE void merge(const Terms& terms, int32_t first, int32_t end) {
  constexpr int most = n * lanes<double>, fewer = most - lanes<double>;
  if constexpr (n == abreast) {
    for (; end - first > most; step > 0 ? first += most : end -= most) {
      merge_vectors<n>(terms, step > 0 ? first : end - most, lanes<double>);
    }
  }
  if (end - first > fewer) return merge_vectors<n>(terms, first, end - first - fewer);
  if constexpr (n > 1) merge<step, n - 1>(terms, first, end);
}

/// Takes `alpha`, the sums of the paths from (0, 0), from a level to the next.
TRANSDUCT_INLINE void sum_from_start(Lattice lattice, Level at, double* alpha) {
  // A level's last label arc and its first blank arc either leave the lattice, with the share 0,
  // or are the only way into their cell, with the share 1.
  const bool label_stays = lattice.last_column(at.number + 1) > at.last;
  const bool blank_stays = lattice.first_column(at.number + 1) == at.first;
  if (label_stays) alpha[at.last + 1] = alpha[at.last] + at.label[at.last];
  // Column u of these terms is column u + 1 of the next level.
  merge<-1>({at.blank + 1, alpha + 1, at.label, alpha, alpha + 1}, at.first, at.last);
  at.label[at.last] = label_stays ? 1 : 0;
  alpha[at.first] += at.blank[at.first];
  at.blank[at.first] = blank_stays ? 1 : 0;
}

/// Takes `beta`, the sums of the paths to the end, from the next level to this one.
TRANSDUCT_INLINE void sum_to_end(Lattice lattice, Level at, double* beta) {
  // The last column has no label arc, and with one frame the other columns have no blank arc.
  const bool has_last_column = at.last == lattice.labels;
  if (!has_last_column && lattice.frames == 1) {
    beta[at.last] = beta[at.last + 1] + at.label[at.last];
    at.blank[at.last] = 0;
    at.label[at.last] = 1;
    return;
  }
  const int32_t end = has_last_column ? at.last : at.last + 1;
  merge<1>({at.blank, beta, at.label, beta + 1, beta}, at.first, end);
  if (!has_last_column) return;
  beta[at.last] += at.blank[at.last];
  at.blank[at.last] = 1;
  at.label[at.last] = 0;
}

/// Sums the paths from the start, or to the end, for each cell of the middle level.
inline void sweep(const Job& job, int64_t b, LatticeHalves halves) {
  const Lattice lattice = job.workspace.utterances[b].lattice;
  double* alpha = job.workspace.wavefront(b, Half::early);
  double* beta = job.workspace.wavefront(b, Half::late);
  if (halves.early) alpha[0] = 0;
  // Arcs that leave the lattice find a column that is still -inf.
  for (int32_t u = 0; halves.late && u <= lattice.width(); ++u) {
    beta[u] = u == lattice.labels ? 0 : -infinity;
  }
  LevelWalk<1> early(job, b, 0);
  LevelWalk<-1> late(job, b, lattice.levels() - 1);
  for_each_level(
      lattice, halves,
      [&]() TRANSDUCT_INLINE_LAMBDA { sum_from_start(lattice, early.next(), alpha); },
      [&]() TRANSDUCT_INLINE_LAMBDA { sum_to_end(lattice, late.next(), beta); });
}

/// Multiplies `count` shares by their occupancy, and returns the posteriors.
TRANSDUCT_INLINE Doubles weigh(double* shares, const double* occupancy, int count) {
  const Doubles posteriors = load_columns(shares, count) * load_columns(occupancy, count);
  store_columns(shares, posteriors, count);
  return posteriors;
}

/// Takes the occupancy from the next level to this one, whose shares are of the cells entered.
TRANSDUCT_INLINE void spread_back(Level at, double* occupancy) {
  for_each_vector<1>(at.first, at.last, [&](int32_t u, int count) TRANSDUCT_INLINE_LAMBDA {
    const Doubles blank = weigh(at.blank + u, occupancy + u, count);
    store_columns(occupancy + u, blank + weigh(at.label + u, occupancy + u + 1, count), count);
  });
  at.blank[at.last] *= occupancy[at.last];
  at.label[at.last] *= occupancy[at.last + 1];
  occupancy[at.last] = at.blank[at.last] + at.label[at.last];
}

/// Takes the occupancy from this level, whose shares are of the cells left, to the next.
TRANSDUCT_INLINE void spread_on(Level at, double* occupancy) {
  at.label[at.last] *= occupancy[at.last];
  occupancy[at.last + 1] = at.label[at.last];
  for_each_vector<-1>(at.first + 1, at.last + 1, [&](int32_t u, int count) TRANSDUCT_INLINE_LAMBDA {
    const Doubles blank = weigh(at.blank + u, occupancy + u, count);
    store_columns(occupancy + u, blank + weigh(at.label + u - 1, occupancy + u - 1, count), count);
  });
  at.blank[at.first] *= occupancy[at.first];
  occupancy[at.first] = at.blank[at.first];
}

/// Carries the occupancy from the middle level outward, and leaves each arc its posterior.
inline void spread(const Job& job, int64_t b, LatticeHalves halves) {
  const Lattice lattice = job.workspace.utterances[b].lattice;
  double* before = job.workspace.wavefront(b, Half::early);
  double* after = job.workspace.wavefront(b, Half::late);
  LevelWalk<-1> early(job, b, lattice.middle() > 0 ? lattice.middle() - 1 : 0);
  LevelWalk<1> late(job, b, lattice.middle());
  for_each_level(
      lattice, halves, [&]() TRANSDUCT_INLINE_LAMBDA { spread_back(early.next(), before); },
      [&]() TRANSDUCT_INLINE_LAMBDA { spread_on(late.next(), after); });
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
