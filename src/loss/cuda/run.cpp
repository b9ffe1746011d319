// The order of the plain loss's stages on CUDA.
#include "lattice/cuda/stages.hpp"
#include "loss/cuda/stages.hpp"

namespace transduct::detail::cuda {

void submit(const LossJob& job, const Stream& stream, const Observer& observer) {
  if (job.problem.batch == 0) return;
  Observation observation(observer);
  const DeviceGuard guard(job.problem.device.index);
  auto* handle = static_cast<cudaStream_t>(stream.cuda_handle());
  if (job.phases.forward) {
    in_range(stages::prepare, [&] { prepare(job, handle); });
    in_range(stages::scores, [&] {
      remove_arcs(job, handle);
      launch_scores(job, handle);
    });
    in_range(stages::lattice, [&] { sum_paths(job, handle); });
  }
  write_outputs(job, job.outputs, handle);
  if (job.phases.backward) in_range(stages::gradient, [&] { launch_gradient(job, handle); });
  if (!stream) synchronize(handle);
}

}  // namespace transduct::detail::cuda
