// The order of the plain loss's stages on CUDA.
#include "lattice/cuda/stages.hpp"
#include "loss/cuda/stages.hpp"

namespace transduct::detail::cuda {

void submit(const LossJob& job, const Stream& stream) {
  if (job.problem.batch == 0) return;
  const DeviceGuard guard(job.problem.device.index);
  auto* handle = static_cast<cudaStream_t>(stream.cuda_handle());
  if (job.phases.forward) {
    prepare(job, handle);
    remove_arcs(job, handle);
    launch_scores(job, handle);
    sum_paths(job, handle);
  }
  write_outputs(job, job.outputs, handle);
  if (job.phases.backward) launch_gradient(job, handle);
  if (!stream) check(cudaStreamSynchronize(handle), "cudaStreamSynchronize");
}

}  // namespace transduct::detail::cuda
