// The order of the fused joiner's forward steps, on every back end.
//
// `steps` is a back end's, for one job:
//   prepare()                checks the integers and lays out the utterances;
//   list(selection)          lists cells, and returns how many or, if only a device knows, a bound;
//   make_exact(count)        normalises the listed cells over the whole vocabulary;
//   choose_shortlists()      calls `choose_shortlist` for each utterance;
//   bound()                  normalises the listed cells over their utterances' shortlists;
//   sum(with_posteriors)     scores the arcs from the reduced rows, sums, and writes the costs;
//   sum_for_round(round)     does as `sum(true)`, but may skip utterances unless `needs_plan`;
//   finish_sums()            sums again any lattice that was skipped and whose arcs are lost;
//   plan_round(round)        assesses the cells, and calls `plan_round` for each utterance;
//   report()                 writes the job's `outputs`;
//   select_for_backward()    turns the reduced rows into their gradient, and lists `to_backward`.
//
// A back end that returns bounds queues every round, and its steps do nothing for an empty list.
#pragma once

#include "joint/selection.hpp"
#include "joint/shortlist.hpp"

namespace transduct::detail {

/// Sums the lattices, and makes bounded cells exact until those that are left don't matter.
template <class Steps>
void sum_in_rounds(const Steps& steps) {
  steps.sum_for_round(0);
  for (int32_t round = 0; round <= last_round; ++round) {
    steps.plan_round(round);
    const int64_t count = steps.list(Selection::to_refine);
    if (count == 0) return;
    steps.make_exact(count);
    steps.sum_for_round(round + 1);
  }
}

/// `steps_for(job)` makes the steps.
template <class StepsFor>
void run_joint_forward(const JointJob& job, bool shortlist, const StepsFor& steps_for) {
  const auto steps = steps_for(job);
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
  if (any_bounded && job.problem.variant.best_path) {
    // One path says nothing of its rivals' cells, but the sum of all paths finds them at once.
    JointJob all_paths = job;
    all_paths.problem.variant.best_path = false;
    sum_in_rounds(steps_for(all_paths));
  }
  if (any_bounded) {
    sum_in_rounds(steps);
    steps.finish_sums();
  } else {
    steps.sum(job.phases.posteriors);
  }
  if (job.reports) {
    steps.report();
  } else if (job.phases.posteriors) {
    steps.select_for_backward();
  }
}

}  // namespace transduct::detail
