// Binds the facts about this build and machine, and the process-wide settings.
#include "interruption.hpp"
#include "module.hpp"
#include "transduct/transduct.hpp"

namespace transduct::python {

void bind_runtime(nb::module_& module) {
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
