// What NumPy and PyTorch call in place of their own allocators. Both get the default allocators.
#include <cstring>
#include <map>

#include "memory/address_book.hpp"
#include "memory/policy.hpp"
#include "memory/registry.hpp"
#include "module.hpp"

namespace transduct::python {
namespace {

// NumPy passes only the pointer back, so the handle lies just before the data.
constexpr std::size_t header_size = 64;  // Keeps the data aligned to a cache line.
static_assert(sizeof(Block) <= header_size);

const Block& header_of(void* data) {
  return *reinterpret_cast<const Block*>(static_cast<std::byte*>(data) - header_size);
}

void* numpy_malloc(void*, std::size_t bytes) noexcept {
  if (bytes > SIZE_MAX - header_size) return nullptr;
  try {
    // NumPy holds the GIL, which the work behind a pending release may need.
    const Block block = detail::Policy::of(default_allocator())
                            .allocate(bytes + header_size, {}, /*may_wait=*/false);
    return reinterpret_cast<std::byte*>(new (block.ptr) Block(block)) + header_size;
  } catch (const std::exception&) {
    return nullptr;  // NumPy raises its own MemoryError.
  }
}

void numpy_free(void*, void* data, std::size_t) noexcept {  // NOLINT(bugprone-exception-escape)
  if (data != nullptr) default_allocator().release(Block(header_of(data)));
}

void* numpy_calloc(void*, std::size_t count, std::size_t size) noexcept {
  std::size_t bytes = 0;
  if (__builtin_mul_overflow(count, size, &bytes)) return nullptr;
  void* const data = numpy_malloc(nullptr, bytes);
  return data != nullptr ? std::memset(data, 0, bytes) : nullptr;
}

void* numpy_realloc(void*, void* old, std::size_t bytes) noexcept {
  void* const data = numpy_malloc(nullptr, bytes);
  if (data == nullptr || old == nullptr) return data;
  std::memcpy(data, old, std::min(bytes, header_of(old).nbytes - header_size));
  numpy_free(nullptr, old, 0);
  return data;
}

/// Version 1 of `PyDataMem_Handler` (NEP 49). Spelt out, so that a build needs no NumPy headers.
struct NumpyHandler {
  char name[127] = "transduct";
  std::uint8_t version = 1;
  void* context = nullptr;
  decltype(&numpy_malloc) malloc = numpy_malloc;
  decltype(&numpy_calloc) calloc = numpy_calloc;
  decltype(&numpy_realloc) realloc = numpy_realloc;
  decltype(&numpy_free) free = numpy_free;
} numpy_handler;

/// Calls `PyDataMem_SetHandler` from NumPy's table of C functions. None means our handler.
nb::object set_numpy_handler(const nb::capsule& table, nb::object handler) {
  constexpr int set_handler_slot = 304;  // From NumPy's __multiarray_api.h.
  if (handler.is_none()) handler = nb::capsule(&numpy_handler, "mem_handler", nullptr);
  const auto set_handler = reinterpret_cast<PyObject* (*)(PyObject*)>(
      static_cast<void**>(table.data())[set_handler_slot]);
  PyObject* const previous = set_handler(handler.ptr());
  if (previous == nullptr) throw nb::python_error();
  return nb::steal(previous);
}

/// Never destroyed: tensors may be freed after the static destructors have run.
struct TorchState {
  detail::AddressBook blocks;
  std::mutex mutex;
  std::map<std::pair<int, void*>, Stream> streams;

  static TorchState& get() {
    static TorchState& state = *new TorchState;
    return state;
  }

  /// PyTorch never destroys its streams, so each is wrapped once. A wrapper for each call would
  /// record an event as it died.
  const Stream& stream(void* handle, int device) {
    const std::lock_guard lock(mutex);
    Stream& wrapped = streams[{device, handle}];
    if (!wrapped) wrapped = Stream::wrap_cuda(handle, device);
    return wrapped;
  }
};

}  // namespace

// PyTorch does not check for null, so a failure is thrown through it, and reaches Python.
extern "C" TRANSDUCT_API void* transduct_torch_allocate(std::size_t bytes, int device,
                                                        void* stream) {
  if (bytes == 0) return nullptr;
  TorchState& state = TorchState::get();
  const Stream& wrapped = state.stream(stream, device);
  return state.blocks.allocate(default_allocator(Device::cuda(device)), bytes, wrapped);
}

extern "C" TRANSDUCT_API void transduct_torch_free(void* ptr, std::size_t, int, void*) {
  if (ptr != nullptr) TorchState::get().blocks.release(ptr);
}

// It is also called for empty tensors, and for memory that PyTorch did not allocate.
extern "C" TRANSDUCT_API void transduct_torch_record_stream(void* ptr, void* stream) {
  TorchState& state = TorchState::get();
  if (const std::optional<Device> device = state.blocks.device_of(ptr)) {
    state.blocks.use_on(ptr, state.stream(stream, device->index));
  }
}

extern "C" TRANSDUCT_API void transduct_torch_empty_cache() { detail::trim_default_allocators(); }

void bind_hooks(nb::module_& module) {
  module.def("set_numpy_handler", set_numpy_handler, nb::arg("table"), nb::arg("handler").none());
}

}  // namespace transduct::python
