// Lets our CPU kernels run on PyTorch's thread pool, which is found at run time and not linked.
#pragma once

#include "runtime/parallel.hpp"

namespace transduct::python {

/// A team of `size` of PyTorch's threads. Those keep spinning after each of PyTorch's operators,
/// so our own threads would compete with them for the cores. The team has our own threads only if
/// PyTorch's can't be used: before PyTorch 2.10, and after a fork, which OpenMP does not survive.
detail::Team torch_team(int size);

}  // namespace transduct::python
