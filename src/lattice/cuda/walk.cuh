// The index arithmetic of a walk over a lattice's levels. A level is the cells of equal t + u.
// Levels are made one after another, so indices are worked out beforehand to keep each round short.
#pragma once

#include <cuda_runtime.h>

#include "lattice/lattice.hpp"

namespace transduct::detail::cuda {

/// The rounds [first, first + count) of a walk.
struct Rounds {
  int32_t first, count;

  __device__ __forceinline__ bool has(int32_t round) const {
    return static_cast<unsigned>(round - first) < static_cast<unsigned>(count);
  }

  __device__ __forceinline__ Rounds operator&(Rounds other) const {
    const int32_t own_end = first + count, other_end = other.first + other.count;
    const int32_t begin = first > other.first ? first : other.first;
    const int32_t end = own_end < other_end ? own_end : other_end;
    return {begin, end > begin ? end - begin : 0};
  }
};

/// When a walk makes a cell of column `u`, and when a blank or a label arc leads to that cell.
struct Column {
  int32_t u;
  Rounds reached, by_blank, by_label;
};

/// Round r makes level `from + (r + 1) * direction` from the level before it.
struct Walk {
  Lattice lattice;
  int32_t from, steps, direction;

  __device__ __forceinline__ Column column(int32_t u) const {
    const Rounds reached = Rounds{0, steps} & holding(from + direction, u);
    return {u, reached, reached & holding(from, u), reached & holding(from, u - direction)};
  }

  /// The row of the arcs' arrays that round 0 uses, and the row after `row`.
  __device__ __forceinline__ int32_t first_row() const {
    return (direction > 0 ? from : from + lattice.frames - 1) % lattice.frames;
  }
  __device__ __forceinline__ int32_t next_row(int32_t row) const {
    row += direction;
    return row < 0 ? lattice.frames - 1 : (row == lattice.frames ? 0 : row);
  }

 private:
  /// The rounds r in which level `level + r * direction` has column u.
  __device__ __forceinline__ Rounds holding(int32_t level, int32_t u) const {
    if (u < 0 || u > lattice.labels) return {0, 0};
    const int32_t count = lattice.frames + (u == lattice.labels ? 1 : 0);  // Paths end in (T, U).
    return {direction > 0 ? u - level : level - (u + count - 1), count};
  }
};

}  // namespace transduct::detail::cuda
