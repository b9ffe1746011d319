#pragma once

#include "joint/job.hpp"

namespace transduct::detail::cpu {

/// Calls `visit(cell, row)` over the lattice of utterance b, if it is ordinary.
template <class Visit>
void for_each_cell(const JointJob& job, int32_t b, const Visit& visit) {
  const Utterance& utterance = job.lattices.utterances[b];
  if (utterance.state != State::ordinary) return;
  for (int32_t t = 0; t < utterance.lattice.frames; ++t) {
    const auto row = static_cast<int32_t>(utterance.first_row) + t * job.problem.columns;
    for (int32_t u = 0; u <= utterance.lattice.labels; ++u) visit(JointCell{b, t, u}, row + u);
  }
}

}  // namespace transduct::detail::cpu
