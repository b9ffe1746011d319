// Stands in for the CUDA runtime in a build without it.
#include "runtime/backend.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct {

bool built_with_cuda() { return false; }
int cuda_device_count() { return 0; }

namespace detail::cuda {

void check_device(int index) {
  fail(ErrorCode::unsupported, "device cuda:", index,
       ": this build of transduct has no CUDA back end. To get it, put nvcc (toolkit 12 or 13) on "
       "PATH and build again: pip install --force-reinstall --no-deps --no-cache-dir . "
       "--config-settings=cmake.define.TRANSDUCT_CUDA=ON, or cmake -DTRANSDUCT_CUDA=ON");
}

// check_device has refused before these are reached.
int current_device() { return 0; }
std::shared_ptr<Queue> make_queue(int) { return nullptr; }
std::shared_ptr<Queue> wrap_queue(void*, int) { return nullptr; }

}  // namespace detail::cuda
}  // namespace transduct
