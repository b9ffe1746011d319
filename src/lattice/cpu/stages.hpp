// The steps of one run, in order. Each returns when it is done.
#pragma once

#include "lattice/job.hpp"

namespace transduct::detail::cpu {

/// Checks the integers if asked to, and fills the workspace's utterances, labels and windows.
void prepare(const Job& job);
/// The scores and the lattices. Writes the loss.
void sum_paths(const Job& job);
void write_gradient(const Job& job);

/// Throws unless a workspace holds what forward leaves.
void check_seal(std::uint64_t found, std::uint64_t expected);

}  // namespace transduct::detail::cpu
