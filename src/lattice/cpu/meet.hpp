#pragma once

#include <algorithm>
#include <cmath>

#include "lattice/job.hpp"

namespace transduct::detail::cpu {

/// Joins the two sweeps of an ordinary utterance at the middle level. Returns the log-probability
/// of all paths and, if it is finite, leaves that level's occupancy in both wavefronts.
inline double meet(const Job& job, int64_t b) {
  const Lattice lattice = job.workspace.utterances[b].lattice;
  double* early = job.workspace.wavefront(b, Half::early);
  double* late = job.workspace.wavefront(b, Half::late);
  const int32_t first = lattice.first_column(lattice.middle());
  const int32_t end = lattice.last_column(lattice.middle()) + 1;

  for (int32_t u = first; u < end; ++u) late[u] += early[u];
  const double* best = std::max_element(late + first, late + end);
  const double largest = *best;
  if (!std::isfinite(largest)) return largest;
  std::fill_n(early, lattice.width() + 1, 0.0);
  double rest = 0;
  for (int32_t u = first; u < end; ++u) {
    early[u] = std::exp(late[u] - largest);
    if (late + u != best) rest += early[u];
  }
  for (int32_t u = first; u < end; ++u) {
    early[u] /= 1 + rest;
    late[u] = early[u];
  }
  return largest + std::log1p(rest);
}

}  // namespace transduct::detail::cpu
