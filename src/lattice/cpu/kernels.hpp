#pragma once

#include "kernels/cpu/dispatch.hpp"
#include "lattice/job.hpp"

namespace transduct::detail::cpu {

/// Which of a lattice's halves a task takes: the levels before its middle, the others, or both.
struct LatticeHalves {
  bool early, late;
};

/// The sums over one lattice, as built for one instruction set. Each call is one thread's task.
struct LatticeKernels {
  /// Sums the paths of each half, from its end of the lattice to the middle.
  void (*sweep)(const Job& job, int64_t utterance, LatticeHalves halves);
  /// Spreads the occupancy from the middle over each half, leaving the arcs' posteriors.
  void (*spread)(const Job& job, int64_t utterance, LatticeHalves halves);
  /// The same two for a whole lattice with any arcs. The first returns its paths' log-probability.
  double (*sum_any_arcs)(const Job& job, int64_t utterance);
  void (*spread_any_arcs)(const Job& job, int64_t utterance);
};

TRANSDUCT_DECLARE_BUILDS(const LatticeKernels& lattice_kernels())

}  // namespace transduct::detail::cpu
