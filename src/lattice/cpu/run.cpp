// Divides the lattices into tasks. No result depends on the division, or on the thread count.
#include <algorithm>

#include "kernels/cpu/tasks.hpp"
#include "lattice/cpu/kernels.hpp"
#include "lattice/cpu/meet.hpp"
#include "lattice/cpu/stages.hpp"
#include "lattice/outputs.hpp"

namespace transduct::detail::cpu {
namespace {

/// The steps of summing one utterance's lattice. Each does nothing where it does not apply.
struct LatticeSteps {
  const Job& job;
  const int32_t* wanted;
  const LatticeKernels& kernels = TRANSDUCT_CHOSEN_BUILD(lattice_kernels);
  const bool is_general = job.problem.variant.has_general_arcs();

  bool is_wanted(int64_t b) const { return wanted == nullptr || wanted[b] != 0; }
  bool is_summed(int64_t b) const { return is_wanted(b) && has_paths(job.workspace.utterances[b]); }

  void sweep(int64_t b, LatticeHalves halves) const {
    if (is_summed(b)) kernels.sweep(job, b, halves);
  }

  void write_cost(int64_t b) const {
    if (!is_wanted(b)) return;
    if (!is_summed(b)) return job.finish(b, state_after_scores(job.workspace.utterances[b]), 0);
    const double log_probability = is_general ? kernels.sum_any_arcs(job, b) : meet(job, b);
    job.finish(b, job.state_after_sums(log_probability), log_probability);
  }

  void spread(int64_t b, LatticeHalves halves) const {
    if (job.phases.posteriors && is_summed(b)) kernels.spread(job, b, halves);
  }

  void all(int64_t b) const {
    if (is_general) {
      write_cost(b);
      if (job.phases.posteriors && is_summed(b)) kernels.spread_any_arcs(job, b);
      return;
    }
    sweep(b, {true, true});
    write_cost(b);
    spread(b, {true, true});
  }
};

}  // namespace

void remove_arcs(const Job& job, const int32_t* wanted) {
  const Problem& p = job.problem;
  if (!p.is_banded()) return;
  const Utterance* utterances = job.workspace.utterances;
  const auto remove = [&](int64_t first, int64_t end) {
    for (int32_t k = 0; k < p.variant.arc_count(); ++k) {
      std::fill_n(job.workspace.arcs(k) + first, end - first, -infinity);
    }
  };
  if (wanted == nullptr) {
    return run_in_parts(std::min(utterances[p.batch].first_cell, p.cells), 1, remove);
  }
  run_tasks(p.batch, [&](int64_t b) {
    const int64_t first = utterances[b].first_cell;
    if (wanted[b] != 0) remove(first, first + utterances[b].lattice.cells());
  });
}

void sum_paths(const Job& job, const int32_t* wanted) {
  // With this many utterances to a thread, the threads stay busy without halving the lattices.
  constexpr int64_t plenty = 4;
  const LatticeSteps steps{job, wanted};
  const int64_t batch = job.problem.batch, threads = current_team().size;
  const int64_t work = job.problem.rows * cell_work;
  if (work < smallest_task || steps.is_general || threads == 1 || batch >= plenty * threads) {
    run_in_parts(batch, work / (batch + 1) + 1, [&](int64_t first, int64_t end) {
      for (int64_t b = first; b < end; ++b) steps.all(b);
    });
  } else {
    run_tasks(
        2 * batch, [&](int64_t i) { steps.sweep(i / 2, {i % 2 == 0, i % 2 == 1}); },
        Schedule::in_shares);
    run_tasks(1, [&](int64_t) {
      for (int64_t b = 0; b < batch; ++b) steps.write_cost(b);
    });
    run_tasks(
        2 * batch, [&](int64_t i) { steps.spread(i / 2, {i % 2 == 0, i % 2 == 1}); },
        Schedule::in_shares);
  }
  if (job.phases.posteriors) job.workspace.header->layout_checksum = job.problem.layout_checksum;
}

void write_outputs(const Job& job, const LatticeOutputs& out) {
  const Problem& p = job.problem;
  if (out.posteriors != nullptr || out.occupancy != nullptr) {
    const auto write = p.is_float64() ? write_cell_outputs<double> : write_cell_outputs<float>;
    run_in_parts(p.batch * out.frames, out.columns * cell_work + 1,
                 [&](int64_t first, int64_t end) {
                   for (int64_t i = first; i < end; ++i) {
                     const auto t = static_cast<int32_t>(i % out.frames);
                     for (int32_t u = 0; u < out.columns; ++u)
                       write(job, out, i / out.frames, t, u);
                   }
                 });
  }
  if (out.label_frames == nullptr && out.label_durations == nullptr) return;
  const int64_t slots = p.batch * p.label_slots;
  run_in_parts(slots, p.cells / (slots + 1) + 1, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) write_label_outputs(job, out, i);
  });
}

}  // namespace transduct::detail::cpu
