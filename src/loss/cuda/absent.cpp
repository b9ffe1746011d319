// Stands in for the CUDA loss in a build without it.
#include "loss/job.hpp"
#include "runtime/backend.hpp"

namespace transduct::detail::cuda {

void submit(const LossJob& job, const Stream&, const Observer&) {
  check_device(job.problem.device.index);
}

}  // namespace transduct::detail::cuda
