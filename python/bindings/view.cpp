// Binds `_core.View`, which Python makes from an address and strides, or from a DLPack capsule.
#include "view.hpp"

#include <nanobind/ndarray.h>

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "runtime/errors/fail.hpp"

namespace transduct::python {
namespace {

using detail::fail;

std::string numpy_name(nb::dlpack::dtype dtype) {
  static constexpr const char* kinds[] = {"int", "uint", "float", "opaque", "bfloat", "complex"};
  if (dtype.code == static_cast<int>(nb::dlpack::dtype_code::Bool)) return "bool";
  return (dtype.code < std::size(kinds) ? kinds[dtype.code] : "float") + std::to_string(dtype.bits);
}

/// The start of DLPack 1's `DLManagedTensorVersioned`.
struct VersionedHead {
  std::uint32_t major, minor;
  void* context;
  void (*deleter)(void*);
  std::uint64_t flags;
};

/// Whether writes through a capsule that is not yet consumed are allowed and reach its producer.
bool is_writable(nb::handle capsule) {
  constexpr const char* versioned = "dltensor_versioned";
  constexpr std::uint64_t read_only = 1, copied = 2;
  if (PyCapsule_IsValid(capsule.ptr(), versioned) == 0) return true;  // Older ones have no flags.
  const auto* head = static_cast<VersionedHead*>(PyCapsule_GetPointer(capsule.ptr(), versioned));
  return (head->flags & (read_only | copied)) == 0;
}

View from_dlpack(const char* argument, nb::handle capsule) {
  auto array = std::make_unique<nb::ndarray<nb::ro>>(nb::cast<nb::ndarray<nb::ro>>(capsule, false));
  View view{
      const_cast<void*>(array->data()), {dtype_named(numpy_name(array->dtype()), argument)}, {}};
  view.layout.shape.assign(array->shape_ptr(), array->shape_ptr() + array->ndim());
  view.layout.strides.assign(array->stride_ptr(), array->stride_ptr() + array->ndim());
  const int type = array->device_type();
  if (type == nb::device::cuda::value || type == nb::device::cuda_managed::value) {
    view.layout.device = Device::cuda(array->device_id());
  } else {
    detail::require(type == nb::device::cpu::value || type == nb::device::cuda_host::value,
                    argument, " is on a device that is neither the CPU nor CUDA");
  }
  view.owner = nb::capsule(
      array.release(), [](void* held) noexcept { delete static_cast<nb::ndarray<nb::ro>*>(held); });
  return view;
}

}  // namespace

DType dtype_named(const std::string& dtype, const char* argument) {
  for (int value = 0; value <= static_cast<int>(DType::uint64); ++value) {
    if (dtype == name_of(static_cast<DType>(value))) return static_cast<DType>(value);
  }
  fail(ErrorCode::invalid_dtype, argument, " has dtype ", dtype, ", which is not supported");
}

void bind_view(nb::module_& module) {
  using Extents = std::vector<std::int64_t>;
  nb::class_<View>(module, "View")
      .def("__init__",
           [](View* self, const char* argument, nb::object owner, std::uintptr_t address,
              const std::string& dtype, Extents shape, Extents strides, int cuda_index) {
             const Device device = cuda_index < 0 ? Device::cpu() : Device::cuda(cuda_index);
             new (self)
                 View{reinterpret_cast<void*>(address),
                      {dtype_named(dtype, argument), std::move(shape), std::move(strides), device},
                      std::move(owner)};
           })
      .def_static("from_dlpack", from_dlpack)
      .def_static("is_writable", is_writable)
      .def_prop_ro("address",
                   [](const View& view) { return reinterpret_cast<std::uintptr_t>(view.address); })
      .def_prop_ro("dtype", [](const View& view) { return name_of(view.layout.dtype); })
      .def_prop_ro("shape", [](const View& view) { return view.layout.shape; });
}

}  // namespace transduct::python
