#include <array>

#include "joint/cpu/stages.hpp"
#include "joint/selection.hpp"
#include "kernels/cpu/tasks.hpp"

namespace transduct::detail::cpu {
namespace {

/// Calls `visit(cell, row)` over the lattice of an ordinary utterance.
template <class Visit>
void for_each_cell(const JointJob& job, int32_t b, const Visit& visit) {
  const Utterance& utterance = job.lattices.utterances[b];
  if (utterance.state != State::ordinary) return;
  for (int32_t t = 0; t < utterance.lattice.frames; ++t) {
    const auto row = static_cast<int32_t>(utterance.first_row) + t * job.problem.columns;
    for (int32_t u = 0; u <= utterance.lattice.labels; ++u) visit(JointCell{b, t, u}, row + u);
  }
}

int32_t threshold_of(const JointJob& job, const Job& lattices, int32_t b) {
  std::array<int32_t, norm_bins> counts{};
  double total = 0;
  for_each_cell(job, b, [&](JointCell cell, int32_t row) {
    if (!lattices.is_cell(b, cell.t, cell.u)) return;
    const Norm norm = norm_of(job, row);
    total += norm.clamped;
    if (norm.unclamped > 0) ++counts[norm.bin()];
  });
  return lowest_kept_bin(counts.data(), job.problem.tolerance * total);
}

}  // namespace

void list_cells(const JointJob& job, bool kept) {
  const JointWorkspace& w = job.workspace;
  const Job lattices = job.lattice_job();
  const int64_t batch = lattices.problem.batch;
  // Each utterance fills its own part of the list, and the parts are then moved together.
  run_tasks(batch, [&](int64_t task) {
    const auto b = static_cast<int32_t>(task);
    const int32_t threshold = kept ? threshold_of(job, lattices, b) : all_cells;
    int32_t* own = w.list + job.lattices.utterances[b].first_row;
    int32_t count = 0;
    for_each_cell(job, b, [&](JointCell cell, int32_t row) {
      if (!is_listed(job, lattices, cell, row, threshold)) return;
      own[count] = row;
      ++count;
    });
    w.counts[b] = count;
  });
  w.header->listed = 0;
  w.header->nan_utterances = 0;
  for (int64_t b = 0; b < batch; ++b) {
    const Utterance& utterance = job.lattices.utterances[b];
    std::memmove(w.list + w.header->listed, w.list + utterance.first_row,
                 w.counts[b] * sizeof(int32_t));
    w.header->listed += w.counts[b];
    if (utterance.gradient_is_nan(true)) ++w.header->nan_utterances;
  }
}

}  // namespace transduct::detail::cpu
