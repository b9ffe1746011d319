// Walks rows of logits in their own order, and finds the cell and the arcs of each.
#pragma once

#include "kernels/cpu/convert.hpp"
#include "lattice/job.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// Consecutive rows of utterance b: columns [u, end) of `frames` frames from t on.
struct Run {
  int64_t b;
  int64_t row;
  int32_t t, u, end;
  int32_t place;                   // Of the first row among the frame's: u, unless pruned.
  int32_t cells_begin, cells_end;  // The columns outside these are padding.
  int32_t frames = 1;              // Only a run of whole frames has several.
};

/// The first column of [first, end) for which `holds` is false. It must be false from there on.
template <class Predicate>
int32_t first_column_without(int32_t first, int32_t end, Predicate holds) {
  while (first < end) {
    const int32_t middle = (first + end) / 2;
    if (holds(middle)) {
      first = middle + 1;
    } else {
      end = middle;
    }
  }
  return first;
}

/// The run of `rows` rows from `row` on, which is row `place` of frame t of utterance b.
TRANSDUCT_INLINE Run run_of(const Job& job, int64_t b, int64_t row, int32_t t, int32_t place,
                            int32_t rows) {
  const Lattice lattice = job.workspace.utterances[b].lattice;
  if (t >= lattice.frames) return {b, row, t, place, place + rows, place, place, place};
  const int32_t u = job.first_column(b, t) + place, end = u + rows;
  const auto within = [&](int32_t column) {
    return column < u ? u : (column < end ? column : end);
  };
  int32_t first = within(0), last = within(lattice.width());
  if (job.problem.variant.windowed) {
    first = first_column_without(first, last, [&](int32_t c) { return job.last_frame(b, c) < t; });
    last = first_column_without(first, last, [&](int32_t c) { return job.first_frame(b, c) <= t; });
  }
  return {b, row, t, u, end, place, first, last};
}

/// Calls `visit(run)` for the logits' rows [first, end).
template <class Visit>
void for_each_run(const Job& job, int64_t first, int64_t end, Visit&& visit) {
  int64_t row = first;
  for (int64_t b = job.owner_of(first); row < end; ++b) {
    const Utterance& utterance = job.workspace.utterances[b];
    const int64_t next = job.workspace.utterances[b + 1].first_row;
    const int64_t stop = next < end ? next : end;
    const int32_t width = job.rows_per_frame(utterance);
    int64_t t = (row - utterance.first_row) / width;
    auto place = static_cast<int32_t>((row - utterance.first_row) % width);
    while (row < stop) {
      const auto rows =
          static_cast<int32_t>(stop - row < width - place ? stop - row : width - place);
      // With bad packed lengths one utterance owns all the rows, which may be more than 2^31.
      Run run =
          run_of(job, b, row, static_cast<int32_t>(t < max_extent ? t : max_extent), place, rows);
      // Without a band, all of a lattice's frames have their cells in the same columns.
      if (rows == width && t < utterance.lattice.frames && !job.problem.is_banded()) {
        const int64_t whole = (stop - row) / width, left = utterance.lattice.frames - t;
        run.frames = static_cast<int32_t>(whole < left ? whole : left);
      }
      visit(run);
      row += int64_t{rows} * run.frames;
      t += run.frames;
      place = 0;
    }
  }
}

/// A frame's arcs lie in as many levels as it has cells, which no prefetcher follows. But only one
/// level is new to each frame, so that is fetched whole, a few frames ahead.
TRANSDUCT_INLINE void prefetch_arcs(const Job& job, const Utterance& utterance, const Run& run,
                                    int32_t t) {
  constexpr int32_t frames_ahead = 2, per_line = cache_line / sizeof(double);
  if (utterance.lattice.width() <= per_line / 2) return;  // So few levels are nearly in order.
  const int32_t new_level = t + run.cells_end + frames_ahead;
  const int64_t start = utterance.first_cell + utterance.lattice.level_start(new_level);
  for (int32_t k = 0; k < job.problem.variant.arc_count(); ++k) {
    const double* level = job.workspace.arcs(k) + start;
    for (int32_t u = run.cells_begin; u < run.cells_end + per_line - 1; u += per_line) {
      prefetch(level, u * int64_t{sizeof(double)});
    }
  }
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
