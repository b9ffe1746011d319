// Stands in for the CUDA fused joiner in a build without it.
#include "joint/job.hpp"
#include "runtime/backend.hpp"

namespace transduct::detail::cuda {

void submit(const JointJob& job, const Stream&, const Observer&) {
  check_device(job.problem.device.index);
}

JointHeader read_header(const JointProblem& problem, const JointHeader*, const Stream&) {
  check_device(problem.device.index);
  return {};
}

}  // namespace transduct::detail::cuda
