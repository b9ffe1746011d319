// Binds a plan to the caller's memory, and hands the job to a back end.
#pragma once

#include "lattice/job.hpp"
#include "transduct/rnnt.hpp"

namespace transduct::detail {

void check_stream(const Problem& problem, const Stream& stream);

void bind_integers(Problem& problem, const void* targets, const void* logit_lengths,
                   const void* target_lengths, const void* windows);

Job bind_job(const Problem& problem, Phases phases, const RnntBuffers& buffers);

void submit(const Job& job, const Stream& stream);

}  // namespace transduct::detail
