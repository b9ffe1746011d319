// The allocators of the whole process.
#pragma once

#include "transduct/allocator.hpp"

namespace transduct::detail {

/// Makes each fork hold the locks of `policy`, so that the child gets a consistent allocator.
void guard_across_fork(Policy& policy);
void stop_guarding(Policy& policy);

/// Trims the default allocators that exist.
void trim_default_allocators();

}  // namespace transduct::detail
