#pragma once

#include "joint/problem.hpp"

namespace transduct::detail {

/// Checks all that can be checked without the data, and cuts the work for `threads` on the CPU.
JointProblem plan_joint(const JointLayouts& layouts, int64_t blank, const JointOptions& options,
                        int threads);

}  // namespace transduct::detail
