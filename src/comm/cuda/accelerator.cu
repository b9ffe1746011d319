// CUDA IPC for staging, a private stream for copies, and stream memory operations for signals.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstring>
#include <optional>

#include "comm/device/accelerator.hpp"
#include "runtime/cuda/device.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::comm {
namespace {

using cuda::check;
using cuda::DeviceGuard;

/// The driver is reached through the runtime, so that the library loads where there is none.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found{};
#if CUDART_VERSION >= 12050
  constexpr unsigned cuda_12_0 = 12000;  // The version whose signatures this file uses.
  check(
      cudaGetDriverEntryPointByVersion(name, &function, cuda_12_0, cudaEnableLegacyStream, &found),
      name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableLegacyStream, &found), name);
#endif
  if (found != cudaDriverEntryPointSuccess) {
    fail(ErrorCode::unsupported, "the CUDA driver has no ", name);
  }
  return reinterpret_cast<Function>(function);
}

/// Forgets the error of a call that only cleans up, and fails only if the device is lost.
void ignore(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
}

template <class Word>
__device__ void copy_word(void* to, const void* from) {
  *static_cast<Word*>(to) = *static_cast<const Word*>(from);
}

__global__ void copy_strided(Strided layout, std::byte* array, std::int64_t first, unsigned count,
                             std::byte* slot, bool sending) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count) return;
  std::byte* const strided = array + layout.offset_of(first + index);
  std::byte* const packed = slot + std::size_t{index} * layout.word;
  void* const to = sending ? packed : strided;
  const void* const from = sending ? strided : packed;
  if (layout.word == 8) return copy_word<std::uint64_t>(to, from);
  if (layout.word == 4) return copy_word<std::uint32_t>(to, from);
  if (layout.word == 2) return copy_word<std::uint16_t>(to, from);
  copy_word<std::uint8_t>(to, from);
}

class CudaAccelerator final : public Accelerator {
 public:
  explicit CudaAccelerator(int index) : index_(index), default_(Stream::wrap_cuda(nullptr, index)) {
    const Current current(index_);
    // The highest priority keeps the copies out of the hardware queues of ordinary streams, where
    // they could sit behind the very wait that they are to end.
    int least = 0, greatest = 0;
    check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cudaDeviceGetStreamPriorityRange");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest),
          "cudaStreamCreateWithPriority");
    copies_ = Stream::wrap_cuda(stream, index);
    warm_up();
  }

  Device device() const override { return Device::cuda(index_); }

  std::byte* allocate(std::size_t bytes, Handle& handle) override {
    const Current current(index_);
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), "cudaMalloc of staging");
    cudaIpcMemHandle_t exported{};
    const cudaError_t status = cudaIpcGetMemHandle(&exported, memory);
    if (status != cudaSuccess) ignore(cudaFree(memory));
    check(status, "cudaIpcGetMemHandle");
    static_assert(sizeof exported == sizeof handle);
    std::memcpy(handle.data(), &exported, sizeof exported);
    return static_cast<std::byte*>(memory);
  }

  std::byte* import(const Handle& handle, std::size_t bytes) override {
    const Current current(index_);
    cudaIpcMemHandle_t exported{};
    std::memcpy(&exported, handle.data(), sizeof exported);
    void* memory = nullptr;
    check(cudaIpcOpenMemHandle(&memory, exported, cudaIpcMemLazyEnablePeerAccess),
          "cudaIpcOpenMemHandle (it needs another process, on this GPU or one with peer access)");
    CUdeviceptr base = 0;
    std::size_t size = 0;
    const CUresult status = address_range_(&base, &size, address_of(memory));
    if (status != CUDA_SUCCESS || base + size < address_of(memory) + bytes) {
      ignore(cudaIpcCloseMemHandle(memory));
      check_driver(status, "cuMemGetAddressRange");
      fail(ErrorCode::runtime, "the peer's device staging has ", size, " bytes, not ", bytes);
    }
    return static_cast<std::byte*>(memory);
  }

  std::byte* pin(void* memory, std::size_t bytes) override {
    const Current current(index_);
    check(cudaHostRegister(memory, bytes, cudaHostRegisterMapped | cudaHostRegisterPortable),
          "cudaHostRegister");
    void* on_device = nullptr;
    const cudaError_t status = cudaHostGetDevicePointer(&on_device, memory, 0);
    if (status != cudaSuccess) ignore(cudaHostUnregister(memory));
    check(status, "cudaHostGetDevicePointer");
    return static_cast<std::byte*>(on_device);
  }

  void free(std::byte* memory) noexcept override { clean_up(cudaFree, memory); }
  void unimport(std::byte* memory) noexcept override { clean_up(cudaIpcCloseMemHandle, memory); }
  void unpin(void* memory) noexcept override { clean_up(cudaHostUnregister, memory); }

  void copy(const Copy& copy) override {
    const Current current(index_);
    if (copy.layout == nullptr) {
      std::byte* const piece = copy.array + copy.offset;
      return check(
          cudaMemcpyAsync(copy.sending ? copy.slot : piece, copy.sending ? piece : copy.slot,
                          copy.bytes, cudaMemcpyDefault, handle_of(copies_)),
          "cudaMemcpyAsync");
    }
    constexpr unsigned threads = 256;
    const auto count = static_cast<unsigned>(copy.bytes / copy.layout->word);
    const auto first = static_cast<std::int64_t>(copy.offset / copy.layout->word);
    copy_strided<<<(count + threads - 1) / threads, threads, 0, handle_of(copies_)>>>(
        *copy.layout, copy.array, first, count, copy.slot, copy.sending);
    check(cudaGetLastError(), "the strided copy kernel");
  }

  const Stream& copy_stream() const override { return copies_; }
  const Stream& default_stream() const override { return default_; }

  void check_stream(const Stream& stream) const override {
    const Current current(index_);
    require(!cuda::is_capturing(handle_of(stream)),
            "send and recv can't be captured in a CUDA graph");
  }

  void signal(const Stream& stream, std::byte* word, std::uint64_t value) override {
    const Current current(index_);
    check_driver(write_(handle_of(stream), address_of(word), value, CU_STREAM_WRITE_VALUE_DEFAULT),
                 "cuStreamWriteValue64");
  }

  void await(const Stream& stream, std::byte* word, std::uint64_t value) override {
    const Current current(index_);
    check_driver(wait_(handle_of(stream), address_of(word), value, CU_STREAM_WAIT_VALUE_GEQ),
                 "cuStreamWaitValue64");
  }

 private:
  /// Makes the device's context current, as driver calls need. A thread that had none keeps it:
  /// going back to device 0 would make a context there.
  struct Current {
    explicit Current(int index) {
      static const auto current_context =
          driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
      CUcontext context = nullptr;
      if (current_context(&context) != CUDA_SUCCESS || context == nullptr) {
        check(cudaSetDevice(index), "cudaSetDevice");
      } else {
        guard.emplace(index);
      }
    }
    std::optional<DeviceGuard> guard;
  };

  static cudaStream_t handle_of(const Stream& stream) {
    return static_cast<cudaStream_t>(stream.cuda_handle());
  }
  static CUdeviceptr address_of(void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

  void check_driver(CUresult status, const char* call) const {
    if (status == CUDA_SUCCESS) return;
    const char* text = nullptr;
    if (error_string_(status, &text) != CUDA_SUCCESS) text = "unknown error";
    fail(ErrorCode::runtime, call, " failed: ", text);
  }

  void clean_up(cudaError_t (*release)(void*), void* memory) const noexcept {
    try {
      const Current current(index_);
      ignore(release(memory));
    } catch (const std::exception&) {  // The driver has shut down, and has released it.
    }
  }

  /// Loading a kernel may wait for every stream, so each kind of copy runs before any is held.
  void warm_up() {
    constexpr std::size_t half = 4096;  // Any size would do.
    void* scratch = nullptr;
    check(cudaMalloc(&scratch, 2 * half), "cudaMalloc");
    const std::unique_ptr<void, void (*)(void*)> owner(scratch,
                                                       [](void* held) { ignore(cudaFree(held)); });
    auto* const bytes = static_cast<std::byte*>(scratch);
    const Strided every_other{1, 1, {2}, {2}};
    copy({bytes, &every_other, 0, 2, bytes + half, true});
    copy({bytes, nullptr, 0, half, bytes + half, true});
    copy({bytes, nullptr, 1, 3, bytes + half, true});
    copies_.synchronize();
  }

  int index_;
  Stream default_;
  Stream copies_;  // Like this object, it lasts as long as the process.
  PFN_cuStreamWriteValue64_v11070 write_ =
      driver_function<PFN_cuStreamWriteValue64_v11070>("cuStreamWriteValue64");
  PFN_cuStreamWaitValue64_v11070 wait_ =
      driver_function<PFN_cuStreamWaitValue64_v11070>("cuStreamWaitValue64");
  PFN_cuMemGetAddressRange_v3020 address_range_ =
      driver_function<PFN_cuMemGetAddressRange_v3020>("cuMemGetAddressRange");
  PFN_cuGetErrorString_v6000 error_string_ =
      driver_function<PFN_cuGetErrorString_v6000>("cuGetErrorString");
};

}  // namespace

std::unique_ptr<Accelerator> make_cuda_accelerator(int index) {
  return std::make_unique<CudaAccelerator>(index);
}

}  // namespace transduct::detail::comm
