// Stage 1: one read of the logits gives each cell's normaliser and the scores of its arcs.
#pragma once

#include <atomic>

#include "kernels/cpu/normaliser.hpp"
#include "lattice/scoring.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

template <class Element>
[[gnu::noinline]] Doubles read_column(const Element* first, int64_t row_stride, int rows) {
  return to_doubles(load_column(first, row_stride, rows), 0);
}

/// Consecutive cells of a frame, one to a lane of doubles, as `score_arcs` reads and writes them.
template <class Element>
struct CellLanes {
  const Job& job;
  const Element* first_row;
  int64_t first_cell;
  const SlotCursor& slots;
  int rows;

  TRANSDUCT_INLINE Doubles logit(int32_t symbol) const {
    const Strides& strides = job.problem.logits_strides;
    return read_column(first_row + symbol * strides.symbol, strides.label, rows);
  }

  TRANSDUCT_INLINE void put_arc(int32_t k, Doubles scores) const {
    double values[lanes<double>];
    store(values, scores);
    double* plane = job.workspace.arcs(k);
    slots.for_next(rows, [&](int i, int64_t slot) { plane[slot] = values[i]; });
  }

  TRANSDUCT_INLINE void put_arcs(int32_t k, Doubles blank, Doubles label) const {
    double blanks[lanes<double>], labels[lanes<double>];
    store(blanks, blank);
    store(labels, label);
    double* const first = job.workspace.arcs(k);
    double* const second = job.workspace.arcs(k + 1);
    slots.for_next(rows, [&](int i, int64_t slot) TRANSDUCT_INLINE_LAMBDA {
      first[slot] = blanks[i];
      second[slot] = labels[i];
    });
  }

  TRANSDUCT_INLINE void put_probability(int32_t j, Doubles values) const {
    store_first(job.workspace.probabilities(j) + first_cell, values, rows);
  }
};

template <class Element>
class Scorer {
 public:
  using Real = RealOf<Element>;
  static constexpr int count = lanes<Real>;

  explicit Scorer(const Job& job)
      : job_(job),
        strides_(job.problem.logits_strides),
        tokens_(0, job.problem.variant.hat ? job.problem.blank : job.problem.tokens, strides_.label,
                strides_.symbol),
        past_blank_(job.problem.blank + 1, job.problem.tokens, strides_.label, strides_.symbol) {}

  void operator()(const Run& run) {
    const Problem& p = job_.problem;
    const Workspace& w = job_.workspace;
    Utterance& utterance = w.utterances[run.b];
    if (run.cells_begin == run.cells_end || utterance.state != State::ordinary) return;

    const auto* logits = static_cast<const Element*>(job_.logits) +
                         job_.offset_of(strides_, run.row, run.b, run.t, run.place);
    const int32_t* labels = w.labels_of(run.b);
    const double earliness = (utterance.lattice.frames - 1) / 2.0 - run.t;
    prefetch_arcs(job_, utterance, run);
    SlotCursor cursor(utterance, run.t, run.cells_begin);
    Doubles poison{};
    for (int32_t u = run.cells_begin; u < run.cells_end; u += count) {
      const int rows = run.cells_end - u < count ? run.cells_end - u : count;
      const Element* first = logits + (u - run.u) * strides_.label;
      const int64_t cell = utterance.cell(run.t, u);
      // First, so that these stores have landed by the time that they are loaded as a vector.
      Element blank_logits[count] = {}, label_logits[count] = {};
      const Strides strides = strides_;  // Copies, which the stores can't be taken to change.
      const int64_t blank = p.blank * strides.symbol;
      for (int i = 0; i < rows; ++i) {
        const Element* row = first + i * strides.label;
        blank_logits[i] = row[blank];
        label_logits[i] = row[labels[u + i] * strides.symbol];
      }
      Normalisers<Real> normalisers = tokens_(first, rows);
      if (p.variant.hat) normalisers.add(past_blank_(first, rows));
      store_first(static_cast<Real*>(w.largest) + cell, normalisers.largest, rows);
      store_first(static_cast<Real*>(w.rest) + cell, normalisers.rest, rows);

      const Vector<Real> at_blank = load(blank_logits), at_label = load(label_logits);
      double rest[count];
      TRANSDUCT_UNROLL for (int lane = 0; lane < count; lane += lanes<double>) {
        store(rest + lane, to_doubles(normalisers.rest, lane));
      }
      if constexpr (std::is_same_v<Real, float>) {
        if (!p.variant.hat) {
          refine_split_rows(normalisers, min(at_blank, at_label), first, labels + u, rows, rest);
        }
      }

      // In doubles: rounding a score of -10 to float would cost more than all other steps together.
      TokenLogits<Doubles> parts[count / lanes<double>];
      TRANSDUCT_UNROLL for (int lane = 0; lane < count; lane += lanes<double>) {
        const bool softmax = p.fused_log_softmax;
        parts[lane / lanes<double>] = {to_doubles(at_blank, lane), to_doubles(at_label, lane),
                                       softmax ? to_doubles(normalisers.largest, lane) : Doubles{},
                                       softmax ? log1p(load(rest + lane)) : Doubles{}};
      }
      for (int lane = 0; lane < rows; lane += lanes<double>) {
        const int own = rows - lane < lanes<double> ? rows - lane : lanes<double>;
        const CellLanes<Element> cells{job_, first + lane * strides_.label, cell + lane, cursor,
                                       own};
        const Doubles met =
            score_arcs<Math>(p, parts[lane / lanes<double>], earliness, cells) + load(rest + lane);
        poison += lane_numbers<double>() < static_cast<double>(own) ? met : Doubles{};
        cursor.advance(own);
      }
    }
    if (__builtin_isnan(reduce(poison, add_vectors)[0])) {
      std::atomic_ref(utterance.spoiled).store(1, std::memory_order_relaxed);
    }
  }

 private:
  /// See `split_floor`.
  TRANSDUCT_INLINE void refine_split_rows(const Normalisers<float>& normalisers, Floats lesser,
                                          const Element* first, const int32_t* labels, int rows,
                                          double* rest) const {
    if (!any(normalisers.rest < split_ratio)) return;
    const Floats term = exp(min(Floats{}, lesser - normalisers.largest));
    const auto split = (term > split_floor) & (normalisers.rest < split_ratio * term);
    if (!any(split)) return;
    const int32_t blank = job_.problem.blank;
    for (int i = 0; i < rows; ++i) {
      if (split[i] == 0 || labels[i] == blank) continue;
      const float largest = normalisers.largest[i];
      rest[i] = tokens_.sum_without(first + i * strides_.label, largest, blank, labels[i]) +
                __builtin_exp(static_cast<double>(lesser[i]) - largest);
    }
  }

  const Job& job_;
  Strides strides_;
  // HAT's softmax leaves out blank, so it is made of the tokens before it and of those after it.
  ColumnsNormaliser<Element> tokens_, past_blank_;
};

inline void scores(const Job& job, int64_t first, int64_t end) {
  visit_element(job.problem.logits_dtype, [&]<class Element>(Element) {
    for_each_run(job, first, end, Scorer<Element>(job));
  });
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
