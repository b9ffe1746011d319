// The Accelerator of CUDA. It shares staging memory by CUDA IPC, copies chunks by a kernel on a
// private stream, and signals and waits by stream memory operations.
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

/// Looks up a function of the CUDA driver. It does so through the runtime, so that our library
/// loads on a machine with no driver.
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

/// Clears the error of a call that only cleans up. Such a call fails only if the device is lost.
void ignore(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
}

constexpr unsigned threads_per_worker = 512;

/// Copies this thread's share of bytes `begin` to `end` of a chunk. The peer fills a slot again
/// while the kernel runs, so loads from a slot must not come from a cache.
template <class Word>
__device__ void copy_share(const CopyJob& job, const CopyCommand& command, std::uint64_t begin,
                           std::uint64_t end) {
  const std::uint64_t step = std::uint64_t{gridDim.x} * blockDim.x * sizeof(Word);
  const std::uint64_t own = (std::uint64_t{blockIdx.x} * blockDim.x + threadIdx.x) * sizeof(Word);
  for (std::uint64_t at = begin + own; at < end; at += step) {
    auto offset = static_cast<std::int64_t>(command.offset + at);
    if (job.layout.dimensions > 0) offset = job.layout.offset_of(offset / job.layout.word);
    auto* const in_array = reinterpret_cast<Word*>(job.array + offset);
    auto* const in_slot = reinterpret_cast<Word*>(command.slot + at);
    if (job.sending) {
      *in_slot = *in_array;
    } else {
      *in_array = __ldcv(in_slot);
    }
  }
}

/// Returns the size of the widest word in which a chunk can be copied. Only the array limits it,
/// since slots are aligned for every size.
__device__ std::uint64_t word_of(const CopyJob& job, const CopyCommand& command) {
  if (job.layout.dimensions > 0) return job.layout.word;
  std::uint64_t word = sizeof(uint4);
  while (reinterpret_cast<std::uintptr_t>(job.array + command.offset) % word != 0) word /= 2;
  return word;
}

__device__ void copy_chunk(const CopyJob& job, const CopyCommand& command) {
  const std::uint64_t word = word_of(job, command), whole = command.bytes / word * word;
  if (word == sizeof(uint4)) copy_share<uint4>(job, command, 0, whole);
  if (word == sizeof(unsigned long long)) copy_share<unsigned long long>(job, command, 0, whole);
  if (word == sizeof(unsigned)) copy_share<unsigned>(job, command, 0, whole);
  if (word == sizeof(unsigned short)) copy_share<unsigned short>(job, command, 0, whole);
  copy_share<unsigned char>(job, command, word == 1 ? 0 : whole, command.bytes);
}

/// Copies one message, by following the host's commands (see commands.hpp). Each block is one of
/// the CommandBuffer's workers, and copies its share of every chunk. Blocks never wait for one
/// another.
__global__ void __launch_bounds__(threads_per_worker) copy_message(const CopyJob job) {
  __shared__ CopyCommand command;
  __shared__ Instruction instruction;
  const bool leads = threadIdx.x == 0;
  std::uint64_t& copied = job.buffer->copied[blockIdx.x];
  // Chunks are numbered across all of a queue's messages, so the count goes on from the last
  // kernel.
  std::uint64_t chunk = leads ? load_shared(copied) : 0;
  for (bool last = false; !last;) {
    if (leads) {
      do {
        instruction = instruction_for(job, chunk, command);
      } while (instruction == Instruction::wait);
    }
    __syncthreads();
    if (instruction == Instruction::stop) return;
    copy_chunk(job, command);
    last = command.offset + command.bytes == job.bytes;
    __threadfence_system();
    __syncthreads();
    ++chunk;
    if (leads) store_shared(copied, chunk);
  }
}

class CudaAccelerator final : public Accelerator {
 public:
  explicit CudaAccelerator(int index) : index_(index), default_(Stream::wrap_cuda(nullptr, index)) {
    const Current current(index_);
    // Loading a kernel may wait for every stream, so ours is loaded before any stream waits for a
    // transfer (see Fence in device_context.hpp).
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, copy_message), "loading the copy kernel");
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

  Stream make_copy_stream() override {
    const Current current(index_);
    // The highest priority keeps the copies out of the hardware queues of ordinary streams. There a
    // copy could sit behind the user's stream that is waiting for that very copy.
    int least = 0, greatest = 0;
    check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cudaDeviceGetStreamPriorityRange");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest),
          "cudaStreamCreateWithPriority");
    return Stream::wrap_cuda(stream, index_);
  }

  void copy(const Stream& stream, const CopyJob& job) override {
    const Current current(index_);
    copy_message<<<CommandBuffer::workers, threads_per_worker, 0, handle_of(stream)>>>(job);
    check(cudaGetLastError(), "the copy kernel");
  }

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
  /// Makes the device's context current while it lives, as driver calls need. A thread that had no
  /// context keeps this one, because going back to device 0 would create a context there.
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

  /// Calls `release` on the memory. If the device's context can't be made current, the driver has
  /// shut down and has released the memory itself, so that error is ignored.
  void clean_up(cudaError_t (*release)(void*), void* memory) const noexcept {
    try {
      const Current current(index_);
      ignore(release(memory));
    } catch (const std::exception&) {
    }
  }

  int index_;
  Stream default_;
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
