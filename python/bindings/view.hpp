#pragma once

#include <cstdint>
#include <string>

#include "module.hpp"
#include "transduct/layout.hpp"

namespace transduct::python {

/// Some framework's array, as the C++ interface needs it.
struct View {
  void* address = nullptr;
  Layout layout;
  nb::object owner;  // Keeps the memory alive.
};

/// The dtype with this NumPy name. For an unsupported one, throws an error that names `argument`.
DType dtype_named(const std::string& dtype, const char* argument);

}  // namespace transduct::python
