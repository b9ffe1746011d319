// One read of the logits gives each cell's normaliser and the scores of its arcs.
#pragma once

#include "kernels/cpu/normaliser.hpp"
#include "lattice/cpu/arc_writer.hpp"
#include "lattice/scoring.hpp"
#include "loss/job.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// Scores runs of rows, a vector's worth of rows at a time.
template <class Element>
class Scorer {
 public:
  using Real = RealOf<Element>;
  static constexpr int count = lanes<Real>;

  explicit Scorer(const LossJob& job)
      : job_(job),
        strides_(job.in.strides),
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
    const double earliness = job_.earliness(run.b, run.t);
    prefetch_arcs(job_, utterance, run);
    SlotCursor cursor(utterance, run.t, run.cells_begin);
    Doubles nan_if_bad{};
    for (int32_t u = run.cells_begin; u < run.cells_end; u += count) {
      const int rows = run.cells_end - u < count ? run.cells_end - u : count;
      const Element* first = logits + (u - run.u) * strides_.label;
      const int64_t cell = utterance.cell(run.t, u);
      // These are gathered early: a vector load right after scalar stores would stall.
      Element blank_logits[count] = {}, label_logits[count] = {};
      const Strides strides = strides_;  // A local copy stays in registers across the stores.
      const int64_t blank = p.blank * strides.symbol;
      for (int i = 0; i < rows; ++i) {
        const Element* row = first + i * strides.label;
        blank_logits[i] = row[blank];
        label_logits[i] = row[labels[u + i] * strides.symbol];
      }
      Normalisers<Real> normalisers = tokens_(first, rows);
      if (p.variant.hat) normalisers.add(past_blank_(first, rows));
      normalisers.rest = max(Vector<Real>{}, normalisers.rest);  // A row of -inf has no terms.
      store_first(static_cast<Real*>(job_.largest) + cell, normalisers.largest, rows);
      store_first(static_cast<Real*>(job_.rest) + cell, normalisers.rest, rows);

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
        const auto duration_logits = [&](int32_t j) TRANSDUCT_INLINE_LAMBDA {
          const int64_t offset = lane * strides_.label + p.duration_column(j) * strides_.symbol;
          return read_column(first + offset, strides_.label, own);
        };
        const Doubles met =
            score_arcs<Math>(p, parts[lane / lanes<double>], earliness, duration_logits,
                             ArcWriter{job_, cell + lane, cursor, own}) +
            load(rest + lane);
        nan_if_bad += lane_numbers<double>() < static_cast<double>(own) ? met : Doubles{};
        cursor.advance(own);
      }
    }
    note_not_finite(utterance, nan_if_bad);
  }

 private:
  /// Replaces `rest` by a more exact sum for the rows that are split: see `split_floor`. `lesser`
  /// is the smaller of the two arcs' logits.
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

  const LossJob& job_;
  Strides strides_;
  // HAT's softmax leaves out blank, so it is made of the tokens before it and of those after it.
  ColumnsNormaliser<Element> tokens_, past_blank_;
};

inline void scores(const LossJob& job, int64_t first, int64_t end) {
  visit_element(job.in.dtype, [&]<class Element>(Element) {
    for_each_run(job, first, end, Scorer<Element>(job));
  });
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
