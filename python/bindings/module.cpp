// The entry point of `transduct._core`, and the Python exception for each of our error codes.
#include "module.hpp"

#include "transduct/error.hpp"

namespace transduct::python {
namespace {

PyObject* exception_type(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid_argument:
      return PyExc_ValueError;
    case ErrorCode::invalid_dtype:
      return PyExc_TypeError;
    case ErrorCode::out_of_memory:
      return PyExc_MemoryError;
    default:
      return PyExc_RuntimeError;
  }
}

void translate(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    PyErr_SetString(exception_type(error.code()), error.what());
  }
}

}  // namespace

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  nb::register_exception_translator(translate);
  bind_view(module);
  bind_rnnt(module);
  bind_joint(module);
  bind_decoder(module);
  bind_runtime(module);
  bind_stream(module);
  bind_memory(module);
  bind_hooks(module);
  bind_communicator(module);
}

}  // namespace transduct::python
