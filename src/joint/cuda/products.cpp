#include "joint/cuda/products.hpp"

#include <map>

#include "runtime/cuda/device.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::cuda {
namespace {

void check_cublas(Cublas::Status status, const char* call) {
  if (status == Cublas::success) return;
  fail(status == Cublas::alloc_failed ? ErrorCode::out_of_memory : ErrorCode::runtime, call,
       " failed: ", cublas().describe(status));
}

/// One to a device, not to a thread: making one can't be captured in a graph, and a warm-up on any
/// thread then serves all. It is never destroyed, since at exit the driver may be gone.
struct SharedHandle {
  std::mutex mutex;
  Cublas::Handle handle = nullptr;
};

SharedHandle& handle_of(int device) {
  static std::mutex mutex;
  static auto& handles = *new std::map<int, SharedHandle>;
  const std::lock_guard lock(mutex);
  return handles[device];
}

Cublas::Type data_type(DType dtype) {
  if (dtype == DType::float16) return Cublas::float16;
  if (dtype == DType::bfloat16) return Cublas::bfloat16;
  return dtype == DType::float32 ? Cublas::float32 : Cublas::float64;
}

Cublas::Compute compute_type(const JointProblem& p, int64_t rows) {
  if (p.is_float64()) return Cublas::in_float64;
  // One row is the bias's gradient, a plain sum that PyTorch would not round either.
  const bool tf32 = p.allow_tf32 && rows > 1 && p.product_dtype == DType::float32;
  return tf32 ? Cublas::in_tf32 : Cublas::in_float32;
}

}  // namespace

Products::Products(const JointProblem& problem, const Scratch& scratch, cudaStream_t stream)
    : problem_(problem) {
  SharedHandle& shared = handle_of(problem.device.index);
  lock_ = std::unique_lock(shared.mutex);
  if (shared.handle == nullptr) {
    require(!is_capturing(stream),
            "the fused joiner can't start cuBLAS while a graph is captured; run one step on this "
            "device first");
    Cublas::Handle made = nullptr;
    check_cublas(cublas().create(&made), "cublasCreate");
    shared.handle = made;
  }
  handle_ = shared.handle;
  check_cublas(cublas().set_stream(handle_, stream), "cublasSetStream");  // Resets the workspace.
  check_cublas(cublas().set_workspace(handle_, scratch.library, problem.tiling.library_bytes),
               "cublasSetWorkspace");
}

void Products::multiply(Factor left, Factor right, void* out, int64_t stride, int64_t rows,
                        int64_t columns, int64_t depth, bool add) const {
  static constexpr float floats[] = {0, 1};
  static constexpr double doubles[] = {0, 1};
  const auto scalar = [&](int i) -> const void* {
    return problem_.is_float64() ? static_cast<const void*>(doubles + i) : floats + i;
  };
  const auto operation = [](Factor factor) {
    return factor.transposed ? Cublas::transposed : Cublas::as_is;
  };
  const Cublas::Type factors = data_type(problem_.product_dtype);
  // cuBLAS is column-major, so it makes the transpose: right' . left'.
  check_cublas(cublas().gemm(handle_, operation(right), operation(left), static_cast<int>(columns),
                             static_cast<int>(rows), static_cast<int>(depth), scalar(1), right.data,
                             factors, static_cast<int>(right.stride), left.data, factors,
                             static_cast<int>(left.stride), scalar(add ? 1 : 0), out,
                             data_type(problem_.real_dtype), static_cast<int>(stride),
                             compute_type(problem_, rows), Cublas::any),
               "cublasGemmEx");
}

}  // namespace transduct::detail::cuda
