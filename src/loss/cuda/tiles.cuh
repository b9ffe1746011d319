// How the scores and the gradient spread the logits' rows over warps.
//
// A warp takes a tile of consecutive rows. Each lane owns one: it finds that row's cell and does
// its scalar work, so this costs one pass for the whole tile. The rows' elements are then streamed
// by groups of lanes, as wide as the rows are long.
#pragma once

#include "loss/job.hpp"
#include "runtime/cuda/launch.cuh"

namespace transduct::detail::cuda {

inline constexpr int pack_bytes = 16;
/// The packs that a lane loads before it uses any.
inline constexpr int packs_in_flight = 4;
inline constexpr int tile_threads = 128;

struct Tiling {
  int group_size;  // Lanes to a row: a power of two.
  int rows;        // To a warp: a multiple of the number of groups, and at most one to a lane.

  static Tiling of(const LossJob& job) {
    constexpr int64_t tile_bytes = 16384;  // What a warp reads, at most, unless one row is more.
    const int64_t row_bytes = job.problem.symbols * static_cast<int64_t>(size_of(job.in.dtype));
    Tiling tiling{2, warp_size};  // Two lanes cover a 32-byte sector.
    while (tiling.group_size < warp_size &&
           tiling.group_size * packs_in_flight * pack_bytes < row_bytes) {
      tiling.group_size *= 2;
    }
    while (tiling.rows > tiling.groups() && tiling.rows * row_bytes > tile_bytes) tiling.rows /= 2;
    return tiling;
  }

  TRANSDUCT_ANYWHERE int groups() const { return warp_size / group_size; }

  int64_t blocks(const Problem& p) const {
    return divide_up(p.rows, int64_t{rows} * (tile_threads / warp_size));
  }
};

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x) % warp_size; }

/// The row that this lane owns, or -1.
__device__ __forceinline__ int64_t owned_row(const Problem& p, Tiling tiling) {
  const int64_t warp = int64_t{blockIdx.x} * (tile_threads / warp_size) + threadIdx.x / warp_size;
  const int64_t row = warp * tiling.rows + lane_index();
  return lane_index() < tiling.rows && row < p.rows ? row : -1;
}

struct Place {
  int64_t b;
  int32_t t, u;  // u counts the frame's rows, which are its columns unless they are pruned.
};

/// Reads the workspace only for packed logits.
__device__ __forceinline__ Place place_of(const LossJob& job, int64_t row) {
  const Problem& p = job.problem;
  int64_t b = 0;
  int32_t width = p.columns;
  if (p.packed) {
    b = job.owner_of(row);
    width = job.workspace.utterances[b].lattice.width();
    row -= job.workspace.utterances[b].first_row;
  } else {
    b = row / (int64_t{p.frames} * width);
    row -= b * p.frames * width;
  }
  return {b, static_cast<int32_t>(row / width), static_cast<int32_t>(row % width)};
}

/// A row as whole aligned packs, and the elements before and after them, which go one by one.
template <class Element>
struct Split {
  static constexpr int pack_size = pack_bytes / sizeof(Element);
  int32_t head, packs, loose;

  __device__ __forceinline__ Split(const Element* row, int32_t symbols, bool unit_stride) {
    const auto misalignment =
        static_cast<int32_t>(reinterpret_cast<std::uintptr_t>(row) % pack_bytes);
    head = (pack_bytes - misalignment) % pack_bytes / static_cast<int32_t>(sizeof(Element));
    if (!unit_stride || head > symbols) head = symbols;
    packs = (symbols - head) / pack_size;
    loose = symbols - packs * pack_size;
  }

  /// The symbol of the i-th loose element.
  __device__ __forceinline__ int64_t loose_symbol(int32_t i) const {
    return i < head ? i : i + packs * pack_size;
  }
};

}  // namespace transduct::detail::cuda
