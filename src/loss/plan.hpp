#pragma once

#include "loss/job.hpp"

namespace transduct::detail {

/// Checks all that can be checked without the data.
LossProblem plan_loss(const RnntLayouts& layouts, int64_t blank, const RnntOptions& options);

}  // namespace transduct::detail
