// The order of the fused joiner's stages on the CPU.
#include "joint/cpu/stages.hpp"
#include "kernels/cpu/tasks.hpp"
#include "lattice/bind.hpp"
#include "lattice/cpu/stages.hpp"

namespace transduct::detail::cpu {
namespace {

void over_reduced_rows(const JointJob& job, void (*kernel)(const JointJob&, int64_t, int64_t)) {
  run_in_parts(job.problem.rows, cell_work,
               [&](int64_t first, int64_t end) { kernel(job, first, end); });
}

void run_forward(const JointJob& job, const JointKernels& kernels) {
  const Job lattices = job.lattice_job();
  JointHeader& header = *job.workspace.header;
  header = {};
  header.seed = job.seed + (job.seed_offset ? *job.seed_offset : 0);
  in_stage(stages::prepare, [&] {
    prepare(lattices);
    list_cells(job, false);
  });
  in_stage(stages::joiner_forward, [&] { kernels.forward(job); });
  in_stage(stages::scores, [&] {
    remove_arcs(lattices);
    over_reduced_rows(job, kernels.score_rows);
  });
  in_stage(stages::lattice, [&] { sum_paths(lattices); });
  if (!job.phases.posteriors) return;
  in_stage(stages::select_cells, [&] {
    over_reduced_rows(job, kernels.differentiate_rows);
    list_cells(job, true);
  });
  header.layout_checksum = job.problem.layout_checksum;
}

}  // namespace

void submit(const JointJob& job, const Stream& stream, const Observer& observer) {
  run_on(stream, observer, [job] {
    const JointKernels& kernels = TRANSDUCT_CHOSEN_BUILD(joint_kernels);
    if (job.phases.forward) run_forward(job, kernels);
    if (!job.phases.backward) return;
    check_workspace(job.problem, job.workspace.header->layout_checksum);
    in_stage(stages::joiner_backward, [&] { kernels.backward(job); });
  });
}

}  // namespace transduct::detail::cpu
