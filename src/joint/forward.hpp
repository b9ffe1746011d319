// The order of the fused joiner's forward steps, on every back end.
#pragma once

#include "joint/selection.hpp"

namespace transduct::detail {

/// `steps` is a back end's:
///   prepare()                checks the integers and lays out the utterances;
///   list(selection)          lists cells, and returns how many or, if it may not wait, a bound;
///   make_exact(count)        normalises the listed cells over the whole vocabulary;
///   choose_shortlists()      calls `choose_shortlist` for each utterance;
///   bound()                  normalises the listed cells over their utterances' shortlists;
///   sum(with_posteriors)     scores the arcs from the reduced rows, sums, and writes the costs;
///   plan_round(round)        assesses the cells, and calls `plan_round` for each utterance;
///   select_for_backward()    turns the reduced rows into their gradient, and lists `to_backward`.
template <class Steps>
void run_joint_forward(const Steps& steps, bool shortlist, bool for_backward) {
  steps.prepare();
  steps.make_exact(steps.list(shortlist ? Selection::probes : Selection::all));
  bool any_bounded = false;
  if (shortlist) {
    steps.choose_shortlists();
    any_bounded = steps.list(Selection::to_bound) > 0;
    if (any_bounded) steps.bound();
    const int64_t without_shortlist = steps.list(Selection::to_refine);
    if (without_shortlist > 0) steps.make_exact(without_shortlist);
  }
  steps.sum(any_bounded || for_backward);
  // It ends, because `plan_round` makes every cell exact after its last round.
  for (int32_t round = 0; any_bounded; ++round) {
    steps.plan_round(round);
    const int64_t count = steps.list(Selection::to_refine);
    if (count == 0) break;
    steps.make_exact(count);
    steps.sum(true);
  }
  if (for_backward) steps.select_for_backward();
}

}  // namespace transduct::detail
