#pragma once

#include "transduct/export.h"

namespace transduct {

/// The threads that CPU work uses. At first: TRANSDUCT_NUM_THREADS, else OMP_NUM_THREADS, else
/// the cores that the process may run on, or its container's CPU quota if that is less.
TRANSDUCT_API int num_threads();

/// Sets that number, from 1 to 1024. Only the fused loss's results may depend on it, and then only
/// by rounding.
TRANSDUCT_API void set_num_threads(int count);

/// A host program's thread pool. Calls `body(argument)` `count` times, as concurrently as it
/// can, and returns when all have returned. The calls never wait for one another.
using ParallelFor = void (*)(void* context, int count, void (*body)(void*), void* argument);

/// Runs CPU work on the host's threads instead of ours, so that two pools do not compete.
/// Null restores ours, and so does a fork, in the child.
TRANSDUCT_API void set_parallel_for(ParallelFor parallel_for, void* context);

}  // namespace transduct
