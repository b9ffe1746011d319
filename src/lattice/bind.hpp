// Binding: the checks of the caller's addresses and stream, made anew at each run.
#pragma once

#include "lattice/job.hpp"

namespace transduct::detail {

/// Throws if the stream is on another device than the problem.
void check_stream(const Problem& problem, const Stream& stream);

/// The addresses that forward needs, as in `RnntBuffers`.
struct ForwardAddresses {
  const void* targets;
  const void* logit_lengths;
  const void* target_lengths;
  const void* windows;
  const void* loss;
};

/// Checks the addresses, and points the problem's integers at theirs.
void bind_forward(Problem& problem, const ForwardAddresses& addresses);

void bind_range_starts(Problem& problem, const void* range_starts);

/// Checks the [B] factors of the utterances' gradients, which may be null.
void check_upstream(const Problem& problem, const void* upstream);

void check_outputs(const Problem& problem, const LatticeOutputs& outputs);

/// Throws unless the checksum found in a workspace is the problem's.
void check_workspace(const Problem& problem, std::uint64_t found);

}  // namespace transduct::detail
