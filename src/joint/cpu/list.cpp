#include <array>

#include "joint/cpu/cells.hpp"
#include "joint/cpu/stages.hpp"
#include "joint/shortlist_cost.hpp"
#include "kernels/cpu/tasks.hpp"

namespace transduct::detail::cpu {
namespace {

int32_t threshold_of(const JointJob& job, int32_t b) {
  std::array<int32_t, bin_count> counts{};
  double total = 0;
  for_each_cell(job, b, [&](JointCell, int32_t row) {
    const Norm norm = norm_of(job, row);
    total += norm.clamped;
    if (norm.unclamped > 0) ++counts[bin_of(norm.unclamped)];
  });
  return backward_threshold(job, b, counts.data(), total);
}

/// Lists an utterance's cells from its own first row of the list on.
void list_utterance(const JointJob& job, const Job& lattices, Selection selection, int32_t b) {
  Progress& progress = job.workspace.progress[b];
  if (selection == Selection::to_backward) progress.threshold = threshold_of(job, b);
  const Utterance& utterance = job.lattices.utterances[b];
  if (selection == Selection::probes && !shortlist_may_pay(job.problem, utterance.lattice)) {
    selection = Selection::all;
  }
  if (!may_list(progress, selection)) return note_count(progress, selection, 0);
  int32_t* own = job.workspace.list + utterance.first_row;
  int32_t count = 0;
  for_each_cell(job, b, [&](JointCell cell, int32_t row) {
    const bool listed = is_listed(job, lattices, selection, cell, row);
    mark(job, selection, row, listed);
    if (!listed) return;
    own[count] = row;
    ++count;
  });
  note_count(progress, selection, count);
}

}  // namespace

int64_t list_cells(const JointJob& job, Selection selection) {
  const JointWorkspace& w = job.workspace;
  const Job lattices = job.lattice_job();
  run_tasks(job.problem.batch,
            [&](int64_t b) { list_utterance(job, lattices, selection, static_cast<int32_t>(b)); });
  JointHeader& header = *w.header;
  header.listed = 0;
  header.nan_utterances = 0;
  for (int64_t b = 0; b < job.problem.batch; ++b) {  // The parts are moved together.
    const Utterance& utterance = job.lattices.utterances[b];
    Progress& progress = w.progress[b];
    progress.first = static_cast<int32_t>(header.listed);
    std::memmove(w.list + progress.first, w.list + utterance.first_row,
                 progress.count * sizeof(int32_t));
    header.listed += progress.count;
    if (utterance.gradient_is_nan(true)) ++header.nan_utterances;
  }
  if (makes_exact(selection)) header.exact_cells += header.listed;
  return header.listed;
}

}  // namespace transduct::detail::cpu
