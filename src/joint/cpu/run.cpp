#include "joint/cpu/stages.hpp"
#include "kernels/cpu/dispatch.hpp"
#include "lattice/cpu/stages.hpp"
#include "kernels/cpu/tasks.hpp"

namespace transduct::detail::cpu {
namespace {

void run_forward(const JointJob& job, const JointKernels& kernels) {
  JointHeader& header = *job.workspace.header;
  header = {.listed = 0,
            .seed = job.seed + (job.seed_offset ? *job.seed_offset : 0),
            .seal = 0,
            .lost = 0};
  prepare(job.checking_job());
  for (int64_t b = 0; b < job.problem.reduced.batch; ++b) {
    for (int32_t u = 0; u < job.lattices.utterances[b].lattice.width(); ++u) job.reduce_label(b, u);
  }
  list_cells(job, false);
  kernels.forward(job);
  const Job reduced = job.reduced_job();
  sum_paths(reduced);
  if (!job.phases.posteriors) return;
  write_gradient(reduced);
  list_cells(job, true);
  header.seal = job.problem.seal;
}

}  // namespace

void submit(const JointJob& job, const Stream& stream) {
  run_on(stream, [job] {
    const JointKernels& kernels = TRANSDUCT_CHOSEN_BUILD(joint_kernels);
    if (job.phases.forward) run_forward(job, kernels);
    if (!job.phases.backward) return;
    check_seal(job.workspace.header->seal, job.problem.seal);
    kernels.backward(job);
  });
}

}  // namespace transduct::detail::cpu
