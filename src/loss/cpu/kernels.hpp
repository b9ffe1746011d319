#pragma once

#include "kernels/cpu/dispatch.hpp"
#include "loss/job.hpp"

namespace transduct::detail::cpu {

/// The two passes over the logits, as built for one instruction set. Each call is one thread's
/// task: the rows [first, end).
struct LossKernels {
  /// Writes the rows' normalisers and the scores of their arcs.
  void (*scores)(const LossJob& job, int64_t first, int64_t end);
  void (*gradient)(const LossJob& job, int64_t first, int64_t end);
};

TRANSDUCT_DECLARE_BUILDS(const LossKernels& loss_kernels())

}  // namespace transduct::detail::cpu
