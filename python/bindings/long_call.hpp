// Runs a loss or the decoder without the GIL, so that Ctrl-C and PyTorch's profiler still work.
#pragma once

#include <functional>

#include "module.hpp"
#include "transduct/observer.hpp"

namespace transduct::python {

/// Runs `work(observer)` without the GIL. The observer runs Python's signal handlers now and then,
/// and cancels the work if one raises, as Ctrl-C's does; that exception is then thrown from here.
/// It also cancels a daemon thread's work when the interpreter exits.
///
/// Unless `stage_range` is None, each stage runs in the context manager `stage_range(name)`.
void run_long_call(nb::handle stage_range, const std::function<void(const Observer&)>& work);

}  // namespace transduct::python
