// The lattice's steps on the CPU, in order. Each returns when it is done. Between `prepare` and
// `sum_paths` the caller scores the arcs.
#pragma once

#include "lattice/job.hpp"

namespace transduct::detail::cpu {

/// A cell's bookkeeping takes about as long as reading this many logits.
inline constexpr int64_t cell_work = 32;

/// Checks the integers if asked to, and fills the workspace's utterances, labels and windows.
void prepare(const Job& job);
/// In a banded lattice, takes all arcs away. The cells in the band then get theirs when scored.
void remove_arcs(const Job& job, const int32_t* wanted = nullptr);
/// Writes the costs and, if the phases ask for them, turns the arcs' scores into posteriors.
/// If `wanted` is not null, both this and `remove_arcs` skip the utterances for which it holds 0.
void sum_paths(const Job& job, const int32_t* wanted = nullptr);
void write_outputs(const Job& job, const LatticeOutputs& outputs);

}  // namespace transduct::detail::cpu
