// Stands in for communicator.cpp in a build with TRANSDUCT_COMM=OFF. The classes exist, so that the
// package imports, but every way to make an engine raises.
#include "comm/absent.hpp"
#include "module.hpp"

namespace transduct::python {
namespace {

struct AbsentOperation {};
struct AbsentEngine {};
struct AbsentMatcher {};

}  // namespace

void bind_communicator(nb::module_& module) {
  const auto refuse = [](const nb::args&) { detail::comm::fail_as_absent(); };
  nb::class_<AbsentOperation>(module, "Operation");  // NOLINT(bugprone-unused-raii)
  nb::class_<AbsentEngine>(module, "Engine")
      .def_static("meet", refuse)
      .def_static("meet_through", refuse);
  nb::class_<AbsentMatcher>(module, "Matcher").def("__init__", refuse);
}

}  // namespace transduct::python
