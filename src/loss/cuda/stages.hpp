// The two passes over the logits. Each is queued on `stream`, whose device is current.
#pragma once

#include "loss/job.hpp"
#include "runtime/cuda/device.hpp"

namespace transduct::detail::cuda {

void launch_scores(const LossJob& job, cudaStream_t stream);
void launch_gradient(const LossJob& job, cudaStream_t stream);

}  // namespace transduct::detail::cuda
