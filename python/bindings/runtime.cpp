#include "interruption.hpp"
#include "module.hpp"
#include "runtime/os/nvidia_library.hpp"
#include "transduct/transduct.hpp"

namespace transduct::python {
namespace {

/// The folders in which Python looks for packages.
std::vector<std::filesystem::path> package_folders() {
  const nb::object encode = nb::module_::import_("os").attr("fsencode");
  std::vector<std::filesystem::path> folders;
  for (const nb::handle entry : nb::module_::import_("sys").attr("path")) {
    if (!nb::isinstance<nb::str>(entry)) continue;
    const std::filesystem::path folder = nb::bytes(encode(entry)).c_str();
    if (folder.is_absolute()) folders.push_back(folder);
  }
  return folders;
}

}  // namespace

void bind_runtime(nb::module_& module) {
  detail::os::set_package_folders(package_folders());
  module.def("version", version);
  module.def("instruction_set", instruction_set);
  module.def("built_with_cuda", built_with_cuda);
  module.def("cuda_device_count", cuda_device_count);
  module.def(
      "synchronize_default_stream",
      [](int index) { Stream::wrap_cuda(nullptr, index).synchronize(); },
      nb::call_guard<Interruptible>());
  module.def("num_threads", num_threads);
  module.def("set_num_threads", set_num_threads);
}

}  // namespace transduct::python
