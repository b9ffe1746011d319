// The policy of the shortlist forward pass, on every back end. docs/shortlist.md derives its
// bounds.
//
// A cell is *exact* once it has been normalised over the whole vocabulary. Until then it is
// *bounded*: normalised over its utterance's shortlist of blank and its own labels, which can only
// raise its arcs' probabilities. The lattice is summed, the bounded cells that paths visit are made
// exact, and so on, until the occupancies of the bounded cells add up to next to nothing.
#pragma once

#include "joint/bins.hpp"
#include "joint/job.hpp"
#include "joint/reduced_rows.hpp"
#include "joint/shortlist_cost.hpp"

namespace transduct::detail {

/// Rounds count from 0. This one makes all of an utterance's cells exact, unless it needs none.
inline constexpr int32_t last_round = 7;

/// What the shapes and options say. The probes then decide for each utterance.
inline bool may_shortlist(const JointProblem& p) {
  constexpr int32_t least_symbols = 48;  // Below this the activations cost more than the product.
  constexpr int32_t most_labels = 1 << 15;  // Finding the distinct ones takes their count squared.
  return p.tolerance > 0 && p.symbols >= least_symbols && p.max_labels <= most_labels &&
         p.rows > 0 && shortlist_may_pay(p, {p.frames, p.max_labels});
}

template <class Math, class Real>
TRANSDUCT_ANYWHERE ReducedSoftmax<Math, double, bool> softmax_of(const JointJob& job,
                                                                 JointCell cell, int32_t row) {
  const Real* reduced = job.reduced_row<Real>(row);
  return {job.problem,
          {reduced[reduced_blank], reduced[reduced_label],
           static_cast<const Real*>(job.workspace.others_largest)[row],
           static_cast<const Real*>(job.workspace.others_rest)[row]},
          job.label_of(cell) == job.problem.blank};
}

/// Whether an utterance's probes, which are its part of the list, look like a trained model's. An
/// untrained model spreads every cell's probability over the vocabulary. Its bounded cells are then
/// far too likely, paths flee to them, and in the end all must be made exact.
template <class Math, class Real>
TRANSDUCT_ANYWHERE bool looks_trained(const JointJob& job, int32_t b) {
  constexpr double sure = 0.8;   // The probability of a confident cell's likeliest token.
  constexpr int32_t one_in = 8;  // So many of the probes must be confident.
  const Progress& progress = job.workspace.progress[b];
  int32_t confident = 0;
  for (int32_t i = 0; i < progress.count; ++i) {
    const int32_t row = job.workspace.list[progress.first + i];
    confident += softmax_of<Math, Real>(job, job.cell_of(row), row).likeliest() >= sure ? 1 : 0;
  }
  return confident * one_in >= progress.count;
}

/// Leaves in `label_places` the first position that has the same label as position u.
TRANSDUCT_ANYWHERE void find_first_of_label(const JointJob& job, int32_t b, int32_t u) {
  const int32_t* labels = job.lattices.labels_of(b);
  int32_t first = 0;
  while (labels[first] != labels[u]) ++first;
  job.label_places_of(b)[u] = first;
}

/// Writes an utterance's shortlist and `label_places`, after `find_first_of_label` for each of its
/// labels. Returns the shortlist's length.
TRANSDUCT_ANYWHERE int32_t write_shortlist(const JointJob& job, int32_t b) {
  const JointProblem& p = job.problem;
  const int32_t* labels = job.lattices.labels_of(b);
  int32_t* shortlist = job.shortlist_of(b);
  int32_t* places = job.label_places_of(b);
  shortlist[0] = p.blank;
  for (int32_t j = 0; j < p.variant.duration_count; ++j) shortlist[1 + j] = p.tokens + j;
  int32_t size = 1 + p.variant.duration_count;
  for (int32_t u = 0; u < job.lattices.utterances[b].lattice.labels; ++u) {
    if (labels[u] == p.blank) {
      places[u] = 0;
    } else if (places[u] < u) {
      places[u] = places[places[u]];
    } else {
      places[u] = size;
      shortlist[size] = labels[u];
      ++size;
    }
  }
  return size;
}

/// Has the next round make all of an utterance's cells exact.
TRANSDUCT_ANYWHERE void give_up_shortlist(Progress& progress) {
  progress.shortlist_size = 0;
  progress.threshold = 0;
  progress.gradient_error = 0;
}

/// The cells that an utterance's windows allow: all, if it has none.
TRANSDUCT_ANYWHERE int64_t allowed_cells(const JointJob& job, const Job& lattices, int32_t b) {
  const Lattice lattice = job.lattices.utterances[b].lattice;
  if (!job.problem.variant.windowed) return lattice.cells();
  int64_t cells = 0;
  for (int32_t u = 0; u <= lattice.labels; ++u) {
    const int32_t frames = lattices.last_frame(b, u) - lattices.first_frame(b, u) + 1;
    cells += frames < 0 ? 0 : (frames < lattice.frames ? frames : lattice.frames);
  }
  return cells;
}

/// Decides whether an utterance is bounded first, or made exact at once.
template <class Math, class Real>
TRANSDUCT_ANYWHERE void choose_shortlist(const JointJob& job, const Job& lattices, int32_t b) {
  Progress& progress = job.workspace.progress[b];
  give_up_shortlist(progress);
  const Utterance& utterance = job.lattices.utterances[b];
  if (!has_paths(utterance) || !shortlist_may_pay(job.problem, utterance.lattice)) return;
  if (!looks_trained<Math, Real>(job, b)) return;
  const int32_t size = write_shortlist(job, b);
  if (!shortlist_pays(job.problem, utterance.lattice, allowed_cells(job, lattices, b), size))
    return;
  progress.shortlist_size = size;
  progress.threshold = bin_count;
}

/// Whether a round assesses an utterance. One of which the last round listed nothing is done.
TRANSDUCT_ANYWHERE bool needs_plan(const JointJob& job, int32_t b, int32_t round) {
  const Progress& progress = job.workspace.progress[b];
  return progress.shortlist_size > 0 && (round == 0 || progress.count > 0);
}

/// What a summed lattice says of a cell, or of all an utterance's.
struct Assessment {
  double bounded_occupancy;  // 0 for an exact cell.
  double norm;               // At most the L1 norm of its logits' gradient, as the lattice has it.
};

/// Assesses a cell of an ordinary utterance and, if it is bounded, leaves its bin in its status.
template <class Math, class Real>
TRANSDUCT_ANYWHERE Assessment assess_cell(const JointJob& job, const Job& lattices, JointCell cell,
                                          int32_t row) {
  constexpr double rarely_visited = 1e-4;  // Such cells add little to the norm, and are left out.
  const Utterance& utterance = job.lattices.utterances[cell.b];
  // The flows also count a cell whose blank a label arc pays, though no path need visit it.
  const Flows<double> flows =
      flows_at(lattices, utterance, cell.t, cell.u, utterance.slot(cell.t, cell.u));
  Assessment found{};
  if (job.workspace.statuses[row] != exact_cell) {
    found.bounded_occupancy = flows.total();
    job.workspace.statuses[row] = static_cast<std::int16_t>(bin_of(flows.total()));
  }
  if (flows.total() > rarely_visited) {
    const auto gradient = softmax_of<Math, Real>(job, cell, row).gradient(flows);
    const auto clamped = [&](double value) { return fmin(fabs(value), job.problem.clamp); };
    found.norm = clamped(gradient.blank) + clamped(gradient.label) + clamped(gradient.others);
  }
  return found;
}

/// Decides what the next round makes exact of an utterance that has a shortlist, from the sum of
/// its cells' assessments, and the `counts` of its bounded cells' bins, in a form that
/// `lowest_kept_bin` takes.
template <class Real, class Counts>
TRANSDUCT_ANYWHERE void plan_round(const JointJob& job, int32_t b, int32_t round, Assessment total,
                                   const Counts& counts) {
  constexpr double gradient_share = 0.25;  // Of the tolerance. The rest is for `to_backward`.
  // However large the tolerance, the cost stays right to about the rounding of its dtype.
  constexpr double cost_rounding = std::is_same_v<Real, float> ? FLT_EPSILON : DBL_EPSILON;
  // The lattice may flush occupancies below 1e-38, so a sum of them far below this means nothing.
  constexpr double least_trusted = 1e-28;

  const JointProblem& p = job.problem;
  Progress& progress = job.workspace.progress[b];
  Utterance& utterance = job.lattices.utterances[b];
  progress.threshold = bin_count;
  if (utterance.state == State::not_finite) return;  // The whole vocabulary holds that NaN too.
  if (utterance.state == State::no_path) {
    // It has none when exact either, but a NaN off the shortlist must still show. Its bounded
    // cells are listed, and the next sum sets its state again.
    utterance.state = State::ordinary;
    return give_up_shortlist(progress);
  }

  const bool is_last =
      round == last_round || is_cheaper_to_finish(p, utterance.lattice, progress.bounded);
  if (p.variant.best_path) {
    // Bounds only raise the other paths, so one that visits no bounded cell is the true best.
    constexpr double on_the_path = 0.5;  // A cell's occupancy is 1 on the path and 0 off it.
    progress.gradient_error = 0;
    if (total.bounded_occupancy < on_the_path) return;
    if (is_last) return give_up_shortlist(progress);
    progress.threshold = bin_of(on_the_path);
    return;
  }

  // Each arc of a path adds at most 2 to the norm of its gradient, for each softmax that it uses.
  const double softmaxes = p.variant.is_timed() || p.variant.hat ? 2 : 1;
  const double path_norm = 2 * softmaxes * p.variant.label_weight * utterance.lattice.levels();
  const double cost = fabs(static_cast<const Real*>(job.loss)[b]);
  const double allowed = fmin(cost * fmin(p.tolerance / 2, cost_rounding),
                              gradient_share * p.tolerance * total.norm / (2 * path_norm));
  const bool is_trusted = allowed >= least_trusted;
  if (is_trusted && total.bounded_occupancy <= allowed) {
    progress.gradient_error = 2 * path_norm * total.bounded_occupancy;
    return;
  }
  if (is_last || (round > 0 && !is_trusted)) return give_up_shortlist(progress);

  // Making cells exact lowers the total, and so raises the occupancy of those that stay bounded.
  // So each round aims below what is allowed, by a margin that grows: 4, 256, 2^18 and so on.
  const double margin = ldexp(1.0, 2 * (round + 1) * (round + 1));
  progress.threshold = lowest_kept_bin(counts, fmax(allowed, least_trusted) / margin);
  // An untrusted sum may leave nothing to list. The rounds would then end with the bound unproved.
  if (progress.threshold == bin_count) give_up_shortlist(progress);
}

}  // namespace transduct::detail
