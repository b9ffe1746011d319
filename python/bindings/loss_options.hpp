// The options of the losses and the decoder, from a Python dict that has them by name. One that is
// missing keeps its C++ default. Python has checked the types, and C++ checks the values.
#pragma once

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "c_api/option_table.hpp"
#include "view.hpp"

namespace transduct::python {

template <class T>
void read_option(T& option, const nb::dict& given, const char* name) {
  const nb::handle value = PyDict_GetItemString(given.ptr(), name);
  if (!value.is_valid()) return;
  if constexpr (std::is_same_v<T, DType>) {
    option = dtype_named(nb::cast<std::string>(value), name);
  } else if constexpr (std::is_enum_v<T>) {
    option = static_cast<T>(nb::cast<std::int32_t>(value));
  } else if constexpr (std::is_same_v<T, std::optional<DType>>) {
    const auto dtype = nb::cast<std::string>(value);
    if (!dtype.empty()) option = dtype_named(dtype, "autocast");
  } else {
    option = nb::cast<T>(value);
  }
}

inline std::int64_t blank_of(const nb::dict& given) {
  return nb::cast<std::int64_t>(given["blank"]);
}

inline RnntOptions loss_options_of(const nb::dict& given) {
  RnntOptions options;
  detail::for_each_loss_option(
      [&](const char* name, auto field, auto) { read_option(options.*field, given, name); });
  return options;
}

inline JointOptions joint_options_of(const nb::dict& given) {
  JointOptions options{.loss = loss_options_of(given)};
  detail::for_each_joiner_option(
      [&](const char* name, auto field, auto) { read_option(options.*field, given, name); });
  return options;
}

inline DecoderOptions decoder_options_from(const nb::dict& given) {
  DecoderOptions options;
  detail::for_each_decoder_option(
      [&](const char* name, auto field, auto) { read_option(options.*field, given, name); });
  return options;
}

}  // namespace transduct::python
