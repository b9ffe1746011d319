// CUDA's virtual memory. The driver's entry points come through the runtime, so that nothing links
// libcuda and the library loads on a machine without it.
#include "memory/pages.hpp"

#include <cudaTypedefs.h>

#include <cstdio>
#include <unordered_map>

#include "runtime/cuda/device.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::cuda {
namespace {

/// A function of the CUDA driver, in the version that toolkit 12 has.
template <class Function>
struct Entry {
  const char* name;
  Function function = nullptr;

  explicit Entry(const char* symbol) : name(symbol) {
    void* address = nullptr;
#if CUDART_VERSION >= 13000
    constexpr unsigned cuda_12_0 = 12000;
    check(cudaGetDriverEntryPointByVersion(name, &address, cuda_12_0, cudaEnableDefault), name);
#else
    check(cudaGetDriverEntryPoint(name, &address, cudaEnableDefault), name);
#endif
    if (address == nullptr) fail(ErrorCode::unsupported, "the CUDA driver lacks ", name);
    function = reinterpret_cast<Function>(address);
  }

  /// Returns false if the device is out of memory. Any other failure throws.
  template <class... Arguments>
  bool operator()(Arguments... arguments) const {
    const CUresult status = function(arguments...);
    if (status == CUDA_SUCCESS || status == CUDA_ERROR_OUT_OF_MEMORY) return status == CUDA_SUCCESS;
    // The runtime numbers its errors as the driver does.
    fail(ErrorCode::runtime, name, " failed: ", cudaGetErrorString(cudaError_t(status)));
  }
};

CUdeviceptr on_device(std::byte* address) { return reinterpret_cast<CUdeviceptr>(address); }

/// One physical allocation for each page, because CUDA maps and unmaps only whole ones.
class CudaPages final : public Pages {
 public:
  explicit CudaPages(int index) : index_(index) {
    const DeviceGuard guard(index_);
    std::size_t free = 0;
    check(cudaMemGetInfo(&free, &capacity_), "cudaMemGetInfo");  // This also starts the context.
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties_.location.id = index;
    const Entry<PFN_cuMemGetAllocationGranularity_v10020> granularity(
        "cuMemGetAllocationGranularity");
    if (!granularity(&page_size_, &properties_, CU_MEM_ALLOC_GRANULARITY_MINIMUM)) {
      fail(ErrorCode::out_of_memory, "out of memory in ", granularity.name);
    }
    // PyTorch and CuPy copy between devices directly, and `cudaDeviceEnablePeerAccess` does not
    // cover mapped memory.
    access_.push_back({properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
    for (int peer = 0; peer < cuda_device_count(); ++peer) {
      int can_access = 0;
      if (peer != index) {
        check(cudaDeviceCanAccessPeer(&can_access, peer, index), "cudaDeviceCanAccessPeer");
      }
      if (can_access == 0) continue;
      access_.push_back(access_.front());
      access_.back().location.id = peer;
    }
  }

  std::size_t page_size() const override { return page_size_; }

  std::byte* reserve(std::size_t bytes) override {
    const DeviceGuard guard(index_);
    CUdeviceptr address = 0;
    if (!reserve_(&address, bytes, page_size_, CUdeviceptr{0}, 0ULL)) return nullptr;
    return reinterpret_cast<std::byte*>(address);
  }

  void unreserve(std::byte* address, std::size_t bytes) override {
    giving_back([&] { unreserve_(on_device(address), bytes); });
  }

  bool unreserves_parts() const override { return false; }

  bool map(std::byte* address, std::size_t bytes) override {
    return bytes <= capacity_ && place(address, bytes, [this](std::size_t) { return create(); });
  }

  void unmap(std::byte* address, std::size_t bytes) override {
    // cuMemUnmap may block, so one call takes the whole run.
    if (bytes > 0) giving_back([&] { unmap_(on_device(address), bytes); });
    for (std::byte* page = address; page < address + bytes; page += page_size_) placed_.erase(page);
  }

  // The page has both addresses for a while. That is defined if streams or events order the
  // operations on one before those on the other ("Virtual Aliasing Support" in CUDA's programming
  // guide), as the allocator's invariant ensures. So nothing is left to do in stream order.
  bool begin_moves(std::span<const Move> moves) override {
    return place(moves.front().to, moves.size() * page_size_,
                 [&](std::size_t page) { return placed_.at(moves[page].from); });
  }
  void finish_moves(std::vector<Move>, const Stream&) override {}

 private:
  /// A page's memory, released with its last address.
  using Memory = std::shared_ptr<const CUmemGenericAllocationHandle>;

  /// Returns a new page, or null if the device is out of memory.
  Memory create() {
    CUmemGenericAllocationHandle handle = 0;
    if (!create_(&handle, page_size_, &properties_, 0ULL)) return nullptr;
    return {new CUmemGenericAllocationHandle(handle), [this](const auto* owned) {
              giving_back([&] { release_(*owned); });
              delete owned;
            }};
  }

  /// Maps `memory_of(n)` at page n of the range, or leaves all of it unmapped.
  template <class MemoryOf>
  bool place(std::byte* address, std::size_t bytes, const MemoryOf& memory_of) {
    const DeviceGuard guard(index_);
    std::size_t mapped = 0;
    try {
      for (; mapped < bytes; mapped += page_size_) {
        const Memory memory = memory_of(mapped / page_size_);
        std::byte* const page = address + mapped;
        if (!memory || !map_(on_device(page), page_size_, std::size_t{0}, *memory, 0ULL)) break;
        placed_.emplace(page, memory);
      }
      if (mapped == bytes && grant_access(address, bytes)) return true;
    } catch (const Error&) {
      unmap(address, mapped);
      throw;
    }
    unmap(address, mapped);
    return false;
  }

  /// cuMemSetAccess may block, so one call takes the whole run. If it refuses the peers, access is
  /// granted to this device alone, with a message.
  bool grant_access(std::byte* address, std::size_t bytes) {
    try {
      return set_access_(on_device(address), bytes, access_.data(), access_.size());
    } catch (const Error& error) {
      if (access_.size() == 1) throw;
      const bool granted = set_access_(on_device(address), bytes, access_.data(), std::size_t{1});
      access_.resize(1);
      std::fprintf(stderr, "transduct: other devices can't reach new memory of cuda:%d: %s\n",
                   index_, error.what());
      return granted;
    }
  }

  /// Giving memory back also happens in destructors. It fails only once the context is lost, at
  /// exit or after a fault that every other call reports, and the memory is lost with it.
  template <class Calls>
  void giving_back(const Calls& calls) {
    try {
      const DeviceGuard guard(index_);
      calls();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  const Entry<PFN_cuMemAddressReserve_v10020> reserve_{"cuMemAddressReserve"};
  const Entry<PFN_cuMemAddressFree_v10020> unreserve_{"cuMemAddressFree"};
  const Entry<PFN_cuMemCreate_v10020> create_{"cuMemCreate"};
  const Entry<PFN_cuMemRelease_v10020> release_{"cuMemRelease"};
  const Entry<PFN_cuMemMap_v10020> map_{"cuMemMap"};
  const Entry<PFN_cuMemUnmap_v10020> unmap_{"cuMemUnmap"};
  const Entry<PFN_cuMemSetAccess_v10020> set_access_{"cuMemSetAccess"};
  int index_;
  CUmemAllocationProp properties_{};
  std::vector<CUmemAccessDesc> access_;  // For this device, and then its peers.
  std::size_t page_size_ = 0;
  std::size_t capacity_ = 0;                       // The device's total memory, in bytes.
  std::unordered_map<std::byte*, Memory> placed_;  // The memory behind each mapped page.
};

}  // namespace

std::unique_ptr<Pages> make_pages(int index) { return std::make_unique<CudaPages>(index); }

}  // namespace transduct::detail::cuda
