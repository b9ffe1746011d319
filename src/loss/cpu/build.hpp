// One build of the kernels. CMake includes this once for each instruction set, with that set's
// compiler flags and with TRANSDUCT_ISA naming its namespace.
#pragma once

#include "loss/cpu/gradient.hpp"
#include "lattice/cpu/any_arcs.hpp"
#include "loss/cpu/kernels.hpp"
#include "lattice/cpu/two_arcs.hpp"
#include "loss/cpu/scores.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

const Kernels& kernels() {  // NOLINT(misc-definitions-in-headers)
  static constexpr Kernels table{scores, sweep, spread, sum_jumps, spread_jumps, gradient};
  return table;
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
