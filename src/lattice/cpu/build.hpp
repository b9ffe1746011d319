// One build of the lattice's kernels. CMake includes this once for each instruction set, with that
// set's compiler flags and with TRANSDUCT_ISA naming its namespace.
#pragma once

#include "lattice/cpu/any_arcs.hpp"
#include "lattice/cpu/kernels.hpp"
#include "lattice/cpu/two_arcs.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

const LatticeKernels& lattice_kernels() {  // NOLINT(misc-definitions-in-headers)
  static constexpr LatticeKernels table{sweep, spread, sum_any_arcs, spread_any_arcs};
  return table;
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
