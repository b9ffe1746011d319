// cublasGemmEx by its documentation, queued on an emulated stream.
#include "kernels/cuda/cublas.hpp"

#include "contract/reference.hpp"
#include "emulator/streams.hpp"

namespace transduct::detail::cuda {
namespace {

// What cublasSetWorkspace documents as the least that it needs.
constexpr std::size_t workspace_alignment = 256, smallest_workspace = 16 << 10;

struct EmulatedHandle {
  cudaStream_t stream = nullptr;
  bool has_workspace = false;
};

EmulatedHandle& state_of(Cublas::Handle handle) { return *static_cast<EmulatedHandle*>(handle); }

struct ColumnMajor {
  const void* data;
  Cublas::Type type;
  std::int64_t leading;
  bool transposed;

  DType dtype() const {
    constexpr DType dtypes[] = {DType::float32, DType::float64, DType::float16};
    return type == Cublas::bfloat16 ? DType::bfloat16 : dtypes[type];
  }
  std::byte* address(std::int64_t row, std::int64_t column) const {
    const std::int64_t index = transposed ? column + row * leading : row + column * leading;
    return static_cast<std::byte*>(const_cast<void*>(data)) + index * size_of(dtype());
  }
  std::vector<double> values(int rows, int columns) const {
    std::vector<double> result(static_cast<std::size_t>(rows) * columns);
    for (int i = 0; i < rows * columns; ++i)
      result[i] = read_element(dtype(), address(i / columns, i % columns));
    return result;
  }
  /// As cuBLAS demands, and aligned as tensor cores want.
  bool fits(int rows, int columns) const {
    return leading >= (transposed ? columns : rows) && leading % 8 == 0 &&
           reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
  }
};

Cublas::Status gemm(Cublas::Handle handle, Cublas::Operation a_operation,
                    Cublas::Operation b_operation, int m, int n, int k, const void* alpha,
                    const void* a_data, Cublas::Type a_type, int lda, const void* b_data,
                    Cublas::Type b_type, int ldb, const void* beta, void* c_data,
                    Cublas::Type c_type, int ldc, Cublas::Compute compute, Cublas::Algorithm) {
  const ColumnMajor a{a_data, a_type, lda, a_operation == Cublas::transposed};
  const ColumnMajor b{b_data, b_type, ldb, b_operation == Cublas::transposed},
      c{c_data, c_type, ldc, false};
  const bool wide = compute == Cublas::in_float64;
  if (!state_of(handle).has_workspace || !a.fits(m, k) || !b.fits(k, n) || !c.fits(m, n) ||
      a_type != b_type || (a_type == Cublas::float64) != wide ||
      c_type != (wide ? Cublas::float64 : Cublas::float32)) {
    return Cublas::invalid_value;
  }
  const double scale = read_element(c.dtype(), static_cast<const std::byte*>(alpha));
  const double kept = read_element(c.dtype(), static_cast<const std::byte*>(beta));
  const bool queued = emulator::queue(state_of(handle).stream, [=] {
    const auto left = a.values(m, k), right = b.values(k, n);
    for (int i = 0; i < m * n; ++i) {
      double sum = 0;
      for (int j = 0; j < k; ++j) sum += left[i / n * k + j] * right[j * n + i % n];
      std::byte* out = c.address(i / n, i % n);
      write_element(c.dtype(), out,
                    scale * sum + (kept == 0 ? 0 : kept * read_element(c.dtype(), out)));
    }
  });
  return queued ? Cublas::success : Cublas::invalid_value;
}

}  // namespace

const Cublas& cublas() {
  static const Cublas functions{
      [](Cublas::Handle* handle) {
        *handle = new EmulatedHandle;
        return Cublas::success;
      },
      [](Cublas::Handle handle, cudaStream_t stream) {
        state_of(handle) = {stream, false};
        return Cublas::success;
      },
      [](Cublas::Handle handle, void* workspace, std::size_t size) {
        state_of(handle).has_workspace =
            reinterpret_cast<std::uintptr_t>(workspace) % workspace_alignment == 0 &&
            size >= smallest_workspace;
        return state_of(handle).has_workspace ? Cublas::success : Cublas::invalid_value;
      },
      gemm, [](Cublas::Status) { return "invalid value"; }};
  return functions;
}

}  // namespace transduct::detail::cuda
