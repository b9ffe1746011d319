// The steps of the fused joiner on the CPU. Each returns when it is done.
#pragma once

#include "joint/job.hpp"
#include "kernels/cpu/dispatch.hpp"

namespace transduct::detail::cpu {

/// Lists the cells that forward computes or, once their gradient is known, those that are `kept`.
void list_cells(const JointJob& job, bool kept);

/// The kernels, as built for one instruction set.
struct JointKernels {
  /// Writes the reduced rows of the listed cells.
  void (*forward)(const JointJob& job);
  /// One thread's task: scores the arcs of the rows [first, end).
  void (*score_rows)(const JointJob& job, int64_t first, int64_t end);
  /// One thread's task: replaces the reduced rows [first, end) by their gradient.
  void (*differentiate_rows)(const JointJob& job, int64_t first, int64_t end);
  /// Writes the four gradients, from the listed cells.
  void (*backward)(const JointJob& job);
};

TRANSDUCT_DECLARE_BUILDS(const JointKernels& joint_kernels())

}  // namespace transduct::detail::cpu
