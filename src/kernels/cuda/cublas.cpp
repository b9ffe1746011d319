#include "kernels/cuda/cublas.hpp"

#include <dlfcn.h>

#include <algorithm>

#include "runtime/errors/fail.hpp"
#include "runtime/os/nvidia_library.hpp"

#if __has_include(<cublas_v2.h>)
#include <cublas_v2.h>
#endif

namespace transduct::detail::cuda {
namespace {

#if __has_include(<cublas_v2.h>)
constexpr int declared[][2] = {{Cublas::success, CUBLAS_STATUS_SUCCESS},
                               {Cublas::alloc_failed, CUBLAS_STATUS_ALLOC_FAILED},
                               {Cublas::as_is, CUBLAS_OP_N},
                               {Cublas::transposed, CUBLAS_OP_T},
                               {Cublas::float32, CUDA_R_32F},
                               {Cublas::float64, CUDA_R_64F},
                               {Cublas::float16, CUDA_R_16F},
                               {Cublas::bfloat16, CUDA_R_16BF},
                               {Cublas::in_float32, CUBLAS_COMPUTE_32F},
                               {Cublas::in_float64, CUBLAS_COMPUTE_64F},
                               {Cublas::in_tf32, CUBLAS_COMPUTE_32F_FAST_TF32},
                               {Cublas::any, CUBLAS_GEMM_DEFAULT}};
static_assert(std::ranges::all_of(declared, [](const int* pair) { return pair[0] == pair[1]; }));
#endif

Cublas load_cublas() {
  // Toolkits 12 and 13 declare these functions alike, so either's library serves.
  constexpr int own_version = CUDART_VERSION / 1000;
  constexpr int other_version = own_version == 12 ? 13 : 12;
  void* const library =
      os::load_nvidia_library("cublas", {own_version, other_version}, "the fused joiner");
  const auto bind = [&]<class Function>(Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(dlsym(library, symbol));
    if (function == nullptr) fail(ErrorCode::unsupported, "this cuBLAS lacks ", symbol);
  };
  Cublas functions{};
  bind(functions.create, "cublasCreate_v2");
  bind(functions.set_stream, "cublasSetStream_v2");
  bind(functions.set_workspace, "cublasSetWorkspace_v2");
  bind(functions.gemm, "cublasGemmEx");
  bind(functions.describe, "cublasGetStatusString");
  return functions;
}

}  // namespace

const Cublas& cublas() {
  static const Cublas functions = load_cublas();
  return functions;
}

}  // namespace transduct::detail::cuda
