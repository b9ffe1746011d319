// The order of the fused joiner's stages on the CPU.
#include <vector>

#include "joint/confidences.hpp"
#include "joint/cpu/stages.hpp"
#include "joint/forward.hpp"
#include "kernels/cpu/tasks.hpp"
#include "lattice/bind.hpp"
#include "lattice/cpu/stages.hpp"

namespace transduct::detail::cpu {
namespace {

/// `wanted` is as for `sum_paths`.
void over_reduced_rows(const JointJob& job, void (*kernel)(const JointJob&, int64_t, int64_t),
                       const int32_t* wanted = nullptr) {
  const int64_t size = job.problem.rows_per_utterance();
  run_in_parts(job.problem.rows, cell_work, [&](int64_t first, int64_t end) {
    if (wanted == nullptr) return kernel(job, first, end);
    for (int64_t b = first / size; b * size < end; ++b) {
      if (wanted[b] != 0) kernel(job, std::max(first, b * size), std::min(end, (b + 1) * size));
    }
  });
}

/// As forward.hpp describes them.
struct ForwardSteps {
  const JointJob& job;
  const JointKernels& kernels;
  const ExternalJoiner& joiner;
  mutable std::vector<int32_t>
      summed{};  // For each utterance: whether the last round's sum had it.

  void make_rows(bool over_shortlists) const {
    if (joiner.reduce) return ask_for_rows(job, joiner, over_shortlists);
    kernels.forward(job, over_shortlists);
  }

  void prepare() const {
    const Stage stage(stages::prepare);
    *job.workspace.header = {};
    job.workspace.header->seed = job.seed + (job.seed_offset ? *job.seed_offset : 0);
    cpu::prepare(job.lattice_job());
  }

  int64_t list(Selection selection) const {
    const Stage stage(stages::select_cells);
    return list_cells(job, selection);
  }

  void make_exact(int64_t /*count*/) const {
    in_stage(stages::joiner_forward, [&] { make_rows(false); });
  }

  void choose_shortlists() const {
    in_stage(stages::select_cells, [&] { cpu::choose_shortlists(job); });
  }

  void bound() const {
    in_stage(stages::shortlist, [&] { make_rows(true); });
  }

  void sum(bool with_posteriors, const int32_t* wanted = nullptr) const {
    Job lattices = job.lattice_job();
    lattices.phases.posteriors = with_posteriors;
    in_stage(stages::scores, [&] {
      remove_arcs(lattices, wanted);
      over_reduced_rows(job, kernels.score_rows, wanted);
    });
    in_stage(stages::lattice, [&] { sum_paths(lattices, wanted); });
  }

  void sum_for_round(int32_t round) const {
    summed.resize(job.problem.batch);
    for (int32_t b = 0; b < job.problem.batch; ++b) summed[b] = needs_plan(job, b, round) ? 1 : 0;
    sum(true, summed.data());
  }

  /// The tiles share their memory with the arcs, so only those of the last sum are left.
  void finish_sums() const {
    for (int32_t& flag : summed) flag = 1 - flag;
    if (std::ranges::count(summed, 1) > 0) sum(true, summed.data());
  }

  void plan_round(int32_t round) const {
    in_stage(stages::select_cells, [&] { plan_rounds(job, round); });
  }

  void report() const {
    const Stage stage(stages::lattice);
    write_outputs(job.lattice_job(), outputs_without_confidences(job));
    if (job.outputs.label_confidences != nullptr) write_confidences(job);
  }

  void select_for_backward() const {
    const Stage stage(stages::gradient);
    over_reduced_rows(job, kernels.differentiate_rows);
    list_cells(job, Selection::to_backward);
    job.workspace.header->layout_checksum = job.problem.layout_checksum;
  }
};

}  // namespace

void submit(const JointJob& job, const ExternalJoiner& joiner, const Stream& stream,
            const Observer& observer) {
  run_on(stream, observer, [job, joiner] {
    const JointKernels& kernels = TRANSDUCT_CHOSEN_BUILD(joint_kernels);
    if (job.phases.forward) {
      const bool takes_shortlists = !joiner.reduce || joiner.takes_shortlists;
      run_joint_forward(job, job.problem.may_shortlist && takes_shortlists,
                        [&](const JointJob& own) { return ForwardSteps{own, kernels, joiner}; });
    }
    if (!job.phases.backward) return;
    check_workspace(job.problem, job.workspace.header->layout_checksum);
    in_stage(stages::joiner_backward, [&] { kernels.backward(job); });
  });
}

}  // namespace transduct::detail::cpu
