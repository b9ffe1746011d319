// Whether an utterance's shortlist is expected to save time. The result is right either way.
//
// The costs are in multiply-adds of the output layer, and were fitted on a CPU with AVX-512. They
// depend on nothing but the utterance and the options, so its results don't depend on the batch.
#pragma once

#include "joint/problem.hpp"
#include "lattice/lattice.hpp"

namespace transduct::detail {

/// A shortlist is used only if the vocabulary is this many times as long. Otherwise it and the
/// exact cells would together cost about as much as making every cell exact.
inline constexpr int32_t least_shortening = 3;

/// The cost of one cell's activations, and of its logits and their softmax over some symbols.
TRANSDUCT_ANYWHERE double normalising_cost(const JointProblem& p, int32_t symbols) {
  constexpr double per_exp = 20, per_activation = 40, per_cell = 2000;
  constexpr double vector = 16;
  const double per_unit = p.product_dtype == DType::bfloat16 ? 0.5 : 1;
  return (symbols + vector / 2) * (per_unit * p.hidden + per_exp) + per_activation * p.hidden +
         per_cell;
}

/// What a round costs for each cell of a lattice: scoring its arcs, summing them, and assessing it.
TRANSDUCT_ANYWHERE double round_cost(const JointProblem& p) {
  constexpr double per_cell = 3000, per_arc = 700;
  return per_cell + per_arc * p.variant.arc_count();
}

/// Whether bounding `cells` of a lattice over `entries` symbols is likely to beat making them
/// exact. It stays true for more cells, a larger lattice, or fewer entries.
TRANSDUCT_ANYWHERE bool shortlist_pays(const JointProblem& p, Lattice lattice, int64_t cells,
                                       int32_t entries) {
  if (entries * least_shortening > p.symbols) return false;
  if (!p.weighs_shortlist) return true;
  constexpr double exact_per_level = 4.5;  // The cells near a trained model's paths.
  constexpr double packing = 40;           // Packing the weight costs as much as so many cells.
  const double rounds = p.variant.best_path ? 5 : 3, exact = normalising_cost(p, p.symbols);
  const double expected = static_cast<double>(cells) * normalising_cost(p, entries) +
                          static_cast<double>(lattice.cells()) * rounds * round_cost(p) +
                          (exact_per_level * (lattice.levels() + 1) + packing * rounds) * exact;
  return expected < static_cast<double>(cells) * exact;
}

/// The same before the labels are read: false if no shortlist could pay in a lattice of this size.
TRANSDUCT_ANYWHERE bool shortlist_may_pay(const JointProblem& p, Lattice lattice) {
  return shortlist_pays(p, lattice, lattice.cells(), 1 + p.variant.duration_count);
}

/// Whether making all of an utterance's `bounded` cells exact costs less than two more rounds.
TRANSDUCT_ANYWHERE bool is_cheaper_to_finish(const JointProblem& p, Lattice lattice,
                                             int32_t bounded) {
  return p.weighs_shortlist && bounded * normalising_cost(p, p.symbols) <
                                   2 * static_cast<double>(lattice.cells()) * round_cost(p);
}

}  // namespace transduct::detail
