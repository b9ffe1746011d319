#pragma once

#include <cuda_runtime.h>

#include "lattice/workspace.hpp"

namespace transduct::detail::cuda {

/// Stores what `score_arcs` finds for one cell.
struct ArcWriter {
  const Workspace& workspace;
  int64_t cell, slot;

  __device__ __forceinline__ void put_arc(int32_t k, double score) const {
    workspace.arcs(k)[slot] = score;
  }
  __device__ __forceinline__ void put_arcs(int32_t k, double blank, double label) const {
    put_arc(k, blank);
    put_arc(k + 1, label);
  }
  __device__ __forceinline__ void put_probability(int32_t j, double value) const {
    workspace.probabilities(j)[cell] = value;
  }
};

}  // namespace transduct::detail::cuda
