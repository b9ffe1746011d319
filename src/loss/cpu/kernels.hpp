#pragma once

#include "lattice/job.hpp"

namespace transduct::detail::cpu {

/// The stages of the loss, as built for one instruction set. Each call is one thread's task.
struct Kernels {
  /// Normalisers and arc scores of the logits' rows [first, end).
  void (*scores)(const Job& job, int64_t first, int64_t end);
  /// Sums the paths of one half of a lattice, from its end to the middle.
  void (*sweep)(const Job& job, int64_t utterance, Half half);
  /// Spreads the occupancy from the middle over one half, leaving the arcs' posteriors.
  void (*spread)(const Job& job, int64_t utterance, Half half);
  /// The same two for a whole lattice with jumps. The first returns its paths' log-probability.
  double (*sum_jumps)(const Job& job, int64_t utterance);
  void (*spread_jumps)(const Job& job, int64_t utterance);
  /// The gradient's rows [first, end).
  void (*gradient)(const Job& job, int64_t first, int64_t end);
};

namespace baseline {
const Kernels& kernels();
}
namespace avx2 {
const Kernels& kernels();
}
namespace avx512 {
const Kernels& kernels();
}
namespace neon {
const Kernels& kernels();
}

}  // namespace transduct::detail::cpu
