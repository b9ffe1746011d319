// From reduced rows to the arcs' scores, and from the arcs' posteriors to the rows' gradient. A
// lane of doubles has a cell.
#pragma once

#include "joint/job.hpp"
#include "joint/reduced_rows.hpp"
#include "kernels/cpu/math.hpp"
#include "kernels/cpu/rows.hpp"
#include "lattice/cpu/arc_writer.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// Up to a vector's worth of consecutive cells of a frame.
template <class Real>
struct ReducedCells {
  const JointJob& job;
  int64_t b;
  int32_t t, u, row;
  int count;
  const SlotCursor& slots;

  Real* column(int32_t index) const { return job.reduced_row<Real>(row) + index; }

  bool any_exact() const {
    bool found = false;
    for (int i = 0; i < count; ++i) found |= job.workspace.statuses[row + i] == exact_cell;
    return found;
  }

  Doubles read(int32_t index) const {
    return read_column(column(index), job.problem.reduced_width(), count);
  }

  void write(int32_t index, Doubles values) const {
    for (int i = 0; i < count; ++i) {
      column(index)[int64_t{i} * job.problem.reduced_width()] = static_cast<Real>(values[i]);
    }
  }

  TRANSDUCT_INLINE auto softmax() const {
    const auto plane = [&](const void* reals) {
      return to_doubles(load_first(static_cast<const Real*>(reals) + row, count), 0);
    };
    const auto label_is_blank = load_as<double>(job.lattices.labels_of(b) + u, count) ==
                                static_cast<double>(job.problem.blank);
    const ReducedTokens<Doubles> tokens{read(reduced_blank), read(reduced_label),
                                        plane(job.workspace.others_largest),
                                        plane(job.workspace.others_rest)};
    return ReducedSoftmax<Math, Doubles, decltype(Doubles{} < 0)>(job.problem, tokens,
                                                                  label_is_blank);
  }
};

/// Calls `visit(cells)` for the cells of ordinary utterances among the rows [first, end).
template <class Real, class Visit>
void for_reduced_cells(const JointJob& job, const Job& lattices, int64_t first, int64_t end,
                       const Visit& visit) {
  for_each_run(lattices, first, end, [&](const Run& run) {
    const Utterance& utterance = job.lattices.utterances[run.b];
    if (run.cells_begin == run.cells_end || utterance.state != State::ordinary) return;
    prefetch_arcs(lattices, utterance, run);
    SlotCursor slots(utterance, run.t, run.cells_begin);
    for (int32_t u = run.cells_begin; u < run.cells_end; u += lanes<double>) {
      const int count = run.cells_end - u < lanes<double> ? run.cells_end - u : lanes<double>;
      const auto row = static_cast<int32_t>(run.row) + (u - run.u);
      visit(ReducedCells<Real>{job, run.b, run.t, u, row, count, slots});
      slots.advance(count);
    }
  });
}

template <class Real>
void score_as(const JointJob& job, int64_t first, int64_t end) {
  const Job lattices = job.lattice_job();
  for_reduced_cells<Real>(job, lattices, first, end, [&](const ReducedCells<Real>& cells) {
    Utterance& utterance = job.lattices.utterances[cells.b];
    const Doubles nan_if_bad = cells.softmax().score(
        lattices.earliness(cells.b, cells.t),
        [&](int32_t j) { return cells.read(reduced_durations + j); },
        ArcWriter{lattices, utterance.cell(cells.t, cells.u), cells.slots, cells.count});
    const auto is_cell = lane_numbers<double>() < static_cast<double>(cells.count);
    note_not_finite(utterance, is_cell ? nan_if_bad : Doubles{});
  });
}

template <class Real>
void differentiate_as(const JointJob& job, int64_t first, int64_t end) {
  const Job lattices = job.lattice_job();
  for_reduced_cells<Real>(job, lattices, first, end, [&](const ReducedCells<Real>& cells) {
    if (!cells.any_exact()) return;  // Backward never takes a bounded cell.
    const Utterance& utterance = job.lattices.utterances[cells.b];
    double blank[lanes<double>] = {}, label[lanes<double>] = {};
    cells.slots.for_next(cells.count, [&](int i, int64_t slot) {
      const Flows<double> flows = flows_at(lattices, utterance, cells.t, cells.u + i, slot);
      blank[i] = flows.blank;
      label[i] = flows.label;
      write_duration_gradients(lattices, utterance.cell(cells.t, cells.u + i), slot,
                               job.reduced_row<Real>(cells.row + i));
    });
    const auto gradient = cells.softmax().gradient({load(blank), load(label), Doubles{}});
    cells.write(reduced_blank, gradient.blank);
    cells.write(reduced_label, gradient.label);
    cells.write(reduced_others, gradient.others);
  });
}

inline void score_reduced_rows(const JointJob& job, int64_t first, int64_t end) {
  if (job.problem.is_float64()) return score_as<double>(job, first, end);
  score_as<float>(job, first, end);
}

inline void differentiate_reduced_rows(const JointJob& job, int64_t first, int64_t end) {
  if (job.problem.is_float64()) return differentiate_as<double>(job, first, end);
  differentiate_as<float>(job, first, end);
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
