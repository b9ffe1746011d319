// One build of the loss's kernels. CMake includes this once for each instruction set, with that
// set's compiler flags and with TRANSDUCT_ISA naming its namespace.
#pragma once

#include "loss/cpu/gradient.hpp"
#include "loss/cpu/kernels.hpp"
#include "loss/cpu/scores.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

const LossKernels& loss_kernels() {  // NOLINT(misc-definitions-in-headers)
  static constexpr LossKernels table{scores, gradient};
  return table;
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
