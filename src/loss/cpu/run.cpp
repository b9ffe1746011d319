// Divides a job into tasks. No result depends on the division, hence none on the thread count.
#include <algorithm>

#include "kernels/cpu/dispatch.hpp"
#include "loss/cpu/kernels.hpp"
#include "lattice/cpu/meet.hpp"
#include "lattice/cpu/stages.hpp"
#include "kernels/cpu/tasks.hpp"
#include "lattice/flows.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::cpu {
namespace {

/// Work is counted in logits; a cell's own bookkeeping costs about as much as this many.
constexpr int64_t cell_work = 32;
/// Less work than this does not repay waking a thread.
constexpr int64_t smallest_task = 1 << 16;
/// Tasks are long, for the prefetcher, but many enough to even out padding and skipped rows.
constexpr int64_t tasks_per_thread = 32;

const Kernels& chosen_kernels() { return TRANSDUCT_CHOSEN_BUILD(kernels); }

/// Calls `task(first, end)` for parts of [0, count), each of whose items is `work`.
template <class Task>
void in_parts(int64_t count, int64_t work, const Task& task) {
  const int64_t step =
      std::max(smallest_task / work, count / (current_team().size * tasks_per_thread)) + 1;
  run_tasks((count + step - 1) / step,
            [&](int64_t i) { task(i * step, std::min(count, (i + 1) * step)); });
}

void over_rows(const Job& job, void (*stage)(const Job&, int64_t, int64_t)) {
  in_parts(job.problem.rows, job.problem.symbols + cell_work,
           [&](int64_t first, int64_t end) { stage(job, first, end); });
}

/// The scores leave out the cells that count as padding, so those have no arcs.
void remove_arcs(const Job& job) {
  const int64_t cells =
      std::min(job.workspace.utterances[job.problem.batch].first_cell, job.problem.cells);
  in_parts(cells, 1, [&](int64_t first, int64_t end) {
    for (const int k : {0, 1}) std::fill_n(job.workspace.arcs(k) + first, end - first, -infinity);
  });
}

void export_posteriors(const Job& job) {
  const int32_t frames = job.posteriors.frames, columns = job.posteriors.columns;
  const auto write = job.problem.logits_dtype == DType::float64 ? write_posteriors<double>
                                                                : write_posteriors<float>;
  in_parts(job.problem.batch * frames, columns * cell_work + 1, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) {
      for (int32_t u = 0; u < columns; ++u) {
        write(job, i / frames, static_cast<int32_t>(i % frames), u);
      }
    }
  });
}

void run_lattices(const Job& job, const Kernels& kernels) {
  const int64_t batch = job.problem.batch;
  const bool has_jumps = job.problem.variant.has_jumps();
  Utterance* utterances = job.workspace.utterances;
  const auto sweep = [&](int64_t b, Half half) {
    if (has_paths(utterances[b])) kernels.sweep(job, b, half);
  };
  const auto finish = [&](int64_t b) {
    State& state = utterances[b].state;
    state = state_after_scores(utterances[b]);
    double log_probability = 0;
    if (has_paths(utterances[b])) {
      log_probability = has_jumps ? kernels.sum_jumps(job, b) : meet(job, b);
      state = job.state_after_sums(log_probability);
    }
    job.write_loss(b, state, 0 - log_probability);
  };
  const auto spread = [&](int64_t b, Half half) {
    if (job.phases.posteriors && has_paths(utterances[b])) kernels.spread(job, b, half);
  };
  const auto whole = [&](int64_t b) {
    if (has_jumps) {
      finish(b);
      if (job.phases.posteriors && has_paths(utterances[b])) kernels.spread_jumps(job, b);
      return;
    }
    for (const Half half : {Half::early, Half::late}) sweep(b, half);
    finish(b);
    for (const Half half : {Half::late, Half::early}) spread(b, half);
  };

  if (job.problem.rows * cell_work < smallest_task) {
    run_tasks(1, [&](int64_t) {
      for (int64_t b = 0; b < batch; ++b) whole(b);
    });
  } else if (has_jumps || batch >= 4 * int64_t{current_team().size}) {
    run_tasks(batch, whole);  // Each lattice stays in one core's cache.
  } else {
    run_tasks(2 * batch, [&](int64_t i) { sweep(i / 2, static_cast<Half>(i % 2)); });
    run_tasks(1, [&](int64_t) {
      for (int64_t b = 0; b < batch; ++b) finish(b);
    });
    run_tasks(2 * batch, [&](int64_t i) { spread(i / 2, static_cast<Half>(i % 2)); });
  }
}

void run(const Job& job) {
  std::uint64_t& seal = job.workspace.header->seal;
  if (job.phases.forward) {
    seal = 0;
    prepare(job);
    sum_paths(job);
    if (job.phases.posteriors) seal = seal_of(job.problem);
  }
  if (job.phases.backward || job.posteriors.data != nullptr) check_seal(seal, seal_of(job.problem));
  if (job.posteriors.data != nullptr) export_posteriors(job);
  if (job.phases.backward) write_gradient(job);
}

}  // namespace

void sum_paths(const Job& job) {
  if (job.problem.is_banded()) remove_arcs(job);
  over_rows(job, chosen_kernels().scores);
  run_lattices(job, chosen_kernels());
}

void write_gradient(const Job& job) { over_rows(job, chosen_kernels().gradient); }

void check_seal(std::uint64_t found, std::uint64_t expected) {
  require(found == expected,
          "backward: workspace does not hold a successful forward pass of this plan");
}

void submit(const Job& job, const Stream& stream) {
  run_on(stream, [job] { run(job); });
}

}  // namespace transduct::detail::cpu
