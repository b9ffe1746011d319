#pragma once

#include <mutex>

#include "joint/cuda/scratch.hpp"
#include "kernels/cuda/cublas.hpp"

namespace transduct::detail::cuda {

/// A row-major matrix of the products' dtype.
struct Factor {
  const void* data;
  int64_t stride;
  bool transposed = false;
};

/// A run's matrix products. While it lives it has the current device's cuBLAS handle to itself.
class Products {
 public:
  Products(const JointProblem& problem, const Scratch& scratch, cudaStream_t stream);

  /// Queues out = left . right, or `+=`. `out` is [rows][stride] reals.
  void multiply(Factor left, Factor right, void* out, int64_t stride, int64_t rows, int64_t columns,
                int64_t depth, bool add) const;

 private:
  const JointProblem& problem_;
  std::unique_lock<std::mutex> lock_;
  Cublas::Handle handle_;
};

}  // namespace transduct::detail::cuda
