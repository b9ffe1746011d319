// The few functions of cuBLAS that the products need. They are declared here, so that a toolkit
// without cuBLAS still builds everything.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

namespace transduct::detail::cuda {

struct Cublas {
  using Handle = void*;
  enum Status : int { success = 0, alloc_failed = 3, invalid_value = 7 };
  enum Operation : int { as_is = 0, transposed = 1 };
  enum Type : int { float32 = 0, float64 = 1, float16 = 2, bfloat16 = 14 };
  enum Compute : int { in_float32 = 68, in_float64 = 70, in_tf32 = 77 };
  enum Algorithm : int { any = -1 };

  Status (*create)(Handle*);
  Status (*set_stream)(Handle, cudaStream_t);
  Status (*set_workspace)(Handle, void*, std::size_t);
  Status (*gemm)(Handle, Operation, Operation, int m, int n, int k, const void* alpha,
                 const void* a, Type, int lda, const void* b, Type, int ldb, const void* beta,
                 void* c, Type, int ldc, Compute, Algorithm);
  const char* (*describe)(Status);
};

/// Loaded on first use, so that nothing else needs the library.
const Cublas& cublas();

}  // namespace transduct::detail::cuda
