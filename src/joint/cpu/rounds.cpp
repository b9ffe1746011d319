// The steps that read single reduced rows on the CPU: the shortlist's policy, in which a task has
// an utterance, and the labels' confidences.
#include <array>

#include "joint/confidences.hpp"
#include "joint/cpu/cells.hpp"
#include "joint/cpu/stages.hpp"
#include "joint/shortlist.hpp"
#include "kernels/cpu/tasks.hpp"

namespace transduct::detail::cpu {
namespace {

struct ScalarMath {
  static double exp(double x) { return std::exp(x); }
};

template <class Real>
void choose_for(const JointJob& job, int32_t b) {
  for (int32_t u = 0; u < job.lattices.utterances[b].lattice.labels; ++u) {
    find_first_of_label(job, b, u);
  }
  choose_shortlist<ScalarMath, Real>(job, job.lattice_job(), b);
}

template <class Real>
void plan_round_for(const JointJob& job, int32_t b, int32_t round) {
  if (!needs_plan(job, b, round)) return;
  const Job lattices = job.lattice_job();
  std::array<int32_t, bin_count> counts{};
  Assessment total{};
  for_each_cell(job, b, [&](JointCell cell, int32_t row) {
    if (!lattices.is_cell(b, cell.t, cell.u)) return;
    const Assessment found = assess_cell<ScalarMath, Real>(job, lattices, cell, row);
    total.bounded_occupancy += found.bounded_occupancy;
    total.norm += found.norm;
    if (job.workspace.statuses[row] != exact_cell) ++counts[job.workspace.statuses[row]];
  });
  plan_round<Real>(job, b, round, total, counts.data());
}

}  // namespace

void choose_shortlists(const JointJob& job) {
  const auto choose = job.problem.is_float64() ? choose_for<double> : choose_for<float>;
  run_tasks(job.problem.batch, [&](int64_t b) { choose(job, static_cast<int32_t>(b)); });
}

void plan_rounds(const JointJob& job, int32_t round) {
  const auto plan = job.problem.is_float64() ? plan_round_for<double> : plan_round_for<float>;
  run_tasks(job.problem.batch, [&](int64_t b) { plan(job, static_cast<int32_t>(b), round); });
}

void write_confidences(const JointJob& job) {
  const JointProblem& p = job.problem;
  const Job lattices = job.lattice_job();
  const auto write =
      p.is_float64() ? write_confidence<ScalarMath, double> : write_confidence<ScalarMath, float>;
  run_in_parts(p.batch * p.label_slots, p.frames + 1, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) write(job, lattices, i);
  });
}

}  // namespace transduct::detail::cpu
