// From the caller's lengths and windows to the workspace's utterances, on every back end.
#pragma once

#include "lattice/job.hpp"

namespace transduct::detail {

/// An utterance with its lengths, but no place in the arrays yet. Bad lengths make it invalid.
TRANSDUCT_ANYWHERE Utterance measure_utterance(const Problem& p, int32_t b) {
  if (check_lengths(p, b).kind != Fault::none) return unplaced_utterance();
  const Lattice lattice{static_cast<int32_t>(p.logit_lengths.at(b)),
                        static_cast<int32_t>(p.target_lengths.at(b))};
  return {0, 0, lattice,
          lattice.frames == 0 && lattice.labels > 0 ? State::no_path : State::ordinary};
}

/// Puts an utterance after the `cells` cells of those before it, and returns the new count.
TRANSDUCT_ANYWHERE int64_t place_utterance(const Problem& p, int64_t b, int64_t cells,
                                           Utterance& utterance) {
  utterance.first_row = p.packed ? cells : b * p.frames * p.columns;
  utterance.first_cell = cells;
  return cells + capped_cells(utterance.lattice.cells());
}

/// Fills `earliest` and `latest` from an utterance's windows. Labels are emitted in order, so none
/// can come before the label before it, or after the one after it. If that leaves some label no
/// frame, the utterance has no path. The windows may lie in `earliest` and `latest` themselves.
TRANSDUCT_ANYWHERE void narrow_windows(const Job& job, int64_t b) {
  const Problem& p = job.problem;
  Utterance& utterance = job.workspace.utterances[b];
  const int32_t frames = utterance.lattice.frames, labels = utterance.lattice.labels;
  const int32_t gap = p.variant.label_takes_frame ? 1 : 0;  // The least between two labels.
  int32_t* earliest = job.workspace.earliest + b * job.workspace.stride;
  int32_t* latest = job.workspace.latest + b * job.workspace.stride;

  for (int32_t u = 0; u < labels; ++u) {
    const int32_t from = u == 0 ? 0 : earliest[u - 1] + gap;
    const int64_t first = p.first_frames.at(b, u);
    earliest[u] = static_cast<int32_t>(first < from ? from : (first < frames ? first : frames));
  }
  latest[labels] = frames - 1;
  for (int32_t u = labels - 1; u >= 0; --u) {
    const int32_t to = u == labels - 1 ? frames - 1 : latest[u + 1] - gap;
    const int64_t last = p.last_frames.at(b, u);
    latest[u] = static_cast<int32_t>(last > to ? to : (last < 0 ? -1 : last));
    if (earliest[u] > latest[u] && utterance.state == State::ordinary) {
      utterance.state = State::no_path;
    }
  }
}

}  // namespace transduct::detail
