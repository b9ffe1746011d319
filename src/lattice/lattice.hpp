#pragma once

#include "lattice/problem.hpp"

namespace transduct::detail {

/// The geometry of one utterance's lattice.
///
/// Cell (t, u) is at level t + u. Its blank arc leads to column u of the next level, its label
/// arc to column u + 1, and every path ends in column U of level T + U. A level is one step of a
/// wavefront, so its arcs are stored side by side: level d is row d mod T of a T x (U+1) array.
/// Levels that share a row have no column in common, so no slot is wasted.
struct Lattice {
  int32_t frames;
  int32_t labels;

  TRANSDUCT_ANYWHERE int32_t width() const { return labels + 1; }
  TRANSDUCT_ANYWHERE int64_t cells() const { return int64_t{frames} * width(); }
  TRANSDUCT_ANYWHERE int32_t levels() const { return frames + labels; }
  /// The level at which the sums from the two ends meet.
  TRANSDUCT_ANYWHERE int32_t middle() const { return levels() / 2; }

  TRANSDUCT_ANYWHERE int32_t first_column(int32_t level) const {
    return level < frames ? 0 : level - frames + 1;
  }
  TRANSDUCT_ANYWHERE int32_t last_column(int32_t level) const {
    return level < labels ? level : labels;
  }

  /// The slot of a level's column 0.
  TRANSDUCT_ANYWHERE int64_t level_start(int32_t level) const {
    return int64_t{level % frames} * width();
  }
  /// `level_start` of the next and of the previous level, without a division.
  TRANSDUCT_ANYWHERE int64_t next_start(int64_t start) const {
    return start + width() == cells() ? 0 : start + width();
  }
  TRANSDUCT_ANYWHERE int64_t previous_start(int64_t start) const {
    return (start == 0 ? cells() : start) - width();
  }
  TRANSDUCT_ANYWHERE int64_t slot(int32_t t, int32_t u) const { return level_start(t + u) + u; }
};

}  // namespace transduct::detail
