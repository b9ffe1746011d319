// What the fused joiner's kernels share: packs of the scratch's elements, and the tile's cells.
#pragma once

#include "joint/cuda/stages.hpp"
#include "kernels/cuda/elements.cuh"
#include "runtime/cuda/launch.cuh"

namespace transduct::detail::cuda {

inline constexpr int joint_threads = 256;
inline constexpr int joint_warps = joint_threads / warp_size;

__device__ __forceinline__ int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * joint_threads + threadIdx.x;
}

/// A lane takes four neighbours of a row at a time, which the scratch's padding keeps aligned.
inline constexpr int quad = 4;
inline constexpr int warp_span = quad * warp_size;

template <class Real>
struct Quad {
  Real at[quad];

  __device__ __forceinline__ static Quad load(const Real* address) {
    uint4 words[sizeof(Quad) / sizeof(uint4)];
#pragma unroll
    for (unsigned i = 0; i < sizeof(Quad) / sizeof(uint4); ++i) {
      words[i] = __ldca(reinterpret_cast<const uint4*>(address) + i);
    }
    Quad values;
    memcpy(&values, words, sizeof values);
    return values;
  }

  template <class Element>
  __device__ __forceinline__ void store(Element* address) const {
    Pack<Element, quad> pack;
#pragma unroll
    for (int i = 0; i < quad; ++i) pack.elements[i] = from_real<Element>(at[i]);
    pack.store(address);
  }

  __device__ __forceinline__ Quad operator+(Quad other) const {
#pragma unroll
    for (int i = 0; i < quad; ++i) other.at[i] += at[i];
    return other;
  }
};

/// Whether the workspace holds what forward leaves. If not, the gradients are NaN.
__device__ __forceinline__ bool has_forward(const JointJob& job) {
  return job.workspace.header->layout_checksum == job.problem.layout_checksum;
}

/// The list's length. It is 0 for a backward pass whose workspace forward did not leave.
__device__ __forceinline__ int64_t listed(const JointJob& job) {
  return job.phases.forward || has_forward(job) ? job.workspace.header->listed : 0;
}

/// For kernels that give a warp to each of a tile's rows.
struct WarpRow {
  int64_t index;
  int32_t lane;
  int32_t listed_row = -1;  // Of its cell, or -1 past the list's end.

  __device__ __forceinline__ WarpRow(const JointJob& job, const Tile& tile)
      : index(thread_in_grid() / warp_size), lane(static_cast<int32_t>(threadIdx.x) % warp_size) {
    const int64_t entry = tile.first + index;
    if (entry < tile.end && entry < listed(job)) listed_row = job.workspace.list[entry];
  }
};

}  // namespace transduct::detail::cuda
