// What NumPy and PyTorch call in place of their own allocators. Both get the default allocators.
#include <map>

#include "memory/address_book.hpp"
#include "memory/host_heap.hpp"
#include "memory/registry.hpp"
#include "module.hpp"

namespace transduct::python {
namespace {

namespace heap = detail::host_heap;

void* numpy_malloc(void*, std::size_t bytes) { return heap::allocate(bytes); }

void* numpy_calloc(void*, std::size_t count, std::size_t size) {
  std::size_t bytes = 0;
  return __builtin_mul_overflow(count, size, &bytes) ? nullptr : heap::allocate_zeroed(bytes);
}

void* numpy_realloc(void*, void* data, std::size_t bytes) { return heap::resize(data, bytes); }

void numpy_free(void*, void* data, std::size_t) { heap::release(data); }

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
