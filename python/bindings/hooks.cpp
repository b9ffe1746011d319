// The C functions through which NumPy and PyTorch allocate from our default allocators, once
// `transduct.hooks` has installed them.
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>

#include "memory/blocks_by_address.hpp"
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
  detail::BlocksByAddress blocks;
  std::mutex mutex;
  std::map<std::pair<int, void*>, Stream> streams;

  static TorchState& get() {
    static TorchState& state = *new TorchState;
    return state;
  }

  /// PyTorch never destroys its streams, so each is wrapped once. A new wrapper for each call
  /// would record a CUDA event in its destructor.
  const Stream& stream(void* handle, int device) {
    const std::lock_guard lock(mutex);
    Stream& wrapped = streams[{device, handle}];
    if (!wrapped) wrapped = Stream::wrap_cuda(handle, device);
    return wrapped;
  }
};

/// Throws through the system's libstdc++, with which PyTorch will catch. Our wheel links its own
/// copy, and `std::uncaught_exceptions` stays wrong if one copy throws what the other catches.
[[noreturn]] void throw_to_torch(const std::string& message) {
  if (void* library = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD)) {
    void* const throw_runtime_error = dlsym(library, "_ZSt21__throw_runtime_errorPKc");
    if (throw_runtime_error != nullptr) {
      reinterpret_cast<void (*)(const char*)>(throw_runtime_error)(message.c_str());
    }
  }
  throw std::runtime_error(message);
}

template <class Hook>
auto called_by_torch(const Hook& hook) {
  try {
    return hook(TorchState::get());
  } catch (const std::exception& error) {
    throw_to_torch(error.what());
  }
}

}  // namespace

// PyTorch does not check for null, so a failure is thrown through it, and reaches Python.
extern "C" TRANSDUCT_API void* transduct_torch_allocate(std::size_t bytes, int device,
                                                        void* stream) {
  if (bytes == 0) return nullptr;
  return called_by_torch([&](TorchState& state) {
    const Stream& wrapped = state.stream(stream, device);
    return state.blocks.allocate(default_allocator(Device::cuda(device)), bytes, wrapped);
  });
}

extern "C" TRANSDUCT_API void transduct_torch_free(void* ptr, std::size_t, int, void*) {
  if (ptr != nullptr) called_by_torch([&](TorchState& state) { state.blocks.release(ptr); });
}

// PyTorch also calls this for empty tensors, and for memory that it did not allocate.
extern "C" TRANSDUCT_API void transduct_torch_record_stream(void* ptr, void* stream) {
  called_by_torch([&](TorchState& state) {
    if (const std::optional<Device> device = state.blocks.device_of(ptr)) {
      state.blocks.use_on(ptr, state.stream(stream, device->index));
    }
  });
}

extern "C" TRANSDUCT_API void transduct_torch_empty_cache() {
  called_by_torch([](TorchState&) { detail::trim_default_allocators(); });
}

void bind_hooks(nb::module_& module) {
  module.def("set_numpy_handler", set_numpy_handler, nb::arg("table"), nb::arg("handler").none());
}

}  // namespace transduct::python
