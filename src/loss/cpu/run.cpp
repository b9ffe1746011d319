// The order of the plain loss's stages on the CPU.
#include "kernels/cpu/tasks.hpp"
#include "lattice/bind.hpp"
#include "lattice/cpu/stages.hpp"
#include "loss/cpu/kernels.hpp"

namespace transduct::detail::cpu {
namespace {

void over_logits(const LossJob& job, void (*kernel)(const LossJob&, int64_t, int64_t)) {
  run_in_parts(job.problem.rows, job.problem.symbols + cell_work,
               [&](int64_t first, int64_t end) { kernel(job, first, end); });
}

void run_loss(const LossJob& job) {
  const LossKernels& kernels = TRANSDUCT_CHOSEN_BUILD(loss_kernels);
  if (job.phases.forward) {
    in_stage(stages::prepare, [&] { prepare(job); });
    in_stage(stages::scores, [&] {
      remove_arcs(job);
      over_logits(job, kernels.scores);
    });
    in_stage(stages::lattice, [&] { sum_paths(job); });
  } else {
    check_workspace(job.problem, job.workspace.header->layout_checksum);
  }
  write_outputs(job, job.outputs);
  if (job.phases.backward) in_stage(stages::gradient, [&] { over_logits(job, kernels.gradient); });
}

}  // namespace

void submit(const LossJob& job, const Stream& stream, const Observer& observer) {
  run_on(stream, observer, [job] { run_loss(job); });
}

}  // namespace transduct::detail::cpu
