// From reduced rows to the arcs' scores, and from the arcs' posteriors to the rows' gradient. A
// lane of doubles has a cell.
#pragma once

#include "joint/job.hpp"
#include "joint/reduced_rows.hpp"
#include "kernels/cpu/math.hpp"
#include "kernels/cpu/rows.hpp"
#include "lattice/cpu/arc_writer.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// Up to a vector's worth of cells: the entries of a batch from `first` on.
template <class Real>
struct ReducedCells {
  const JointJob& job;
  const CellBatch& batch;
  int first, count;
  const int64_t* rows;
  const int64_t* offsets;  // Of their reduced rows.

  Real* column(int32_t index) const { return static_cast<Real*>(job.workspace.reduced) + index; }

  bool any_exact() const {
    bool found = false;
    for (int i = 0; i < count; ++i) found |= job.workspace.statuses[rows[i]] == exact_cell;
    return found;
  }

  Doubles read(int32_t index) const { return read_column<Real>({column(index), offsets}, count); }

  void write(int32_t index, Doubles values) const {
    for (int i = 0; i < count; ++i) column(index)[offsets[i]] = static_cast<Real>(values[i]);
  }

  TRANSDUCT_INLINE auto softmax() const {
    const auto plane = [&](const void* address) {
      const auto* reals = static_cast<const Real*>(address);
      if (rows[count - 1] - rows[0] >= count) return read_column<Real>({reals, rows}, count);
      return to_doubles(load_first(reals + rows[0], count), 0);
    };
    const auto label_is_blank =
        load_as<double>(batch.labels + first, count) == static_cast<double>(job.problem.blank);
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
  const int64_t width = job.problem.reduced_width();
  CellBatch batch(lattices, most_cells_in_batch);
  BatchArray<int64_t> rows, offsets;
  const auto process = [&] {
    for (int i = 0; i < batch.count; i += lanes<double>) {
      visit(ReducedCells<Real>{job, batch, i, batch.lanes_from<double>(i), rows + i, offsets + i});
    }
  };
  for_each_run(lattices, first, end, [&](const Run& run) {
    const Utterance& utterance = job.lattices.utterances[run.b];
    if (run.cells_begin == run.cells_end || utterance.state != State::ordinary) return;
    const auto note = [&](int i, int count, int32_t frame, int32_t place) {
      const int64_t row = run.row + int64_t{frame} * (run.end - run.u) + place;
      write_progression<int64_t>(rows + i, count, row, 1);
      write_progression(offsets + i, count, row * width, width);
    };
    batch.add(run, note, process);
  });
  batch.finish(process);
}

template <class Real>
void score_as(const JointJob& job, int64_t first, int64_t end) {
  const Job lattices = job.lattice_job();
  for_reduced_cells<Real>(job, lattices, first, end, [&](const ReducedCells<Real>& cells) {
    const ArcWriter writer{lattices, cells.batch, cells.first};
    const Doubles nan_if_bad = cells.softmax().score(
        writer.earliness(), [&](int32_t j) { return cells.read(reduced_durations + j); }, writer);
    note_not_finite(cells.batch.utterance(), writer.of_cells(nan_if_bad));
  });
}

template <class Real>
void differentiate_as(const JointJob& job, int64_t first, int64_t end) {
  const Job lattices = job.lattice_job();
  for_reduced_cells<Real>(job, lattices, first, end, [&](const ReducedCells<Real>& cells) {
    if (!cells.any_exact()) return;  // Backward never takes a bounded cell.
    const CellBatch& batch = cells.batch;
    double blank[lanes<double>] = {}, label[lanes<double>] = {};
    for (int lane = 0; lane < cells.count; ++lane) {
      const int i = cells.first + lane;
      const Flows<double> flows =
          flows_at(lattices, batch.utterance(), batch.t[i], batch.u[i], batch.slots[i]);
      blank[lane] = flows.blank;
      label[lane] = flows.label;
      write_duration_gradients(lattices, batch.cell(i), batch.slots[i],
                               cells.column(0) + cells.offsets[lane]);
    }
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
