// One read of the logits gives each cell's normaliser and the scores of its arcs.
#pragma once

#include "kernels/cpu/normaliser.hpp"
#include "lattice/cpu/arc_writer.hpp"
#include "lattice/scoring.hpp"
#include "loss/job.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// Scores runs of rows, a batch of cells at a time.
template <class Element>
class Scorer {
 public:
  using Real = RealOf<Element>;
  static constexpr int count = lanes<Real>;

  explicit Scorer(const LossJob& job)
      : job_(job),
        strides_(job.in.strides),
        batch_(job, batch_capacity(job.problem.symbols * sizeof(Element))),
        tokens_(0, job.problem.variant.hat ? job.problem.blank : job.problem.tokens, strides_.label,
                strides_.symbol),
        past_blank_(job.problem.blank + 1, job.problem.tokens, strides_.label, strides_.symbol) {}

  TRANSDUCT_INLINE void operator()(const Run& run) {
    if (run.cells_begin == run.cells_end) return;
    if (job_.workspace.utterances[run.b].state != State::ordinary) return;
    const int64_t start = job_.offset_of(strides_, run.row, run.b, run.t, run.place);
    const int64_t to_frame = job_.frame_stride(strides_, run.end - run.u), to_row = strides_.label;
    const auto note = [&](int i, int cells, int32_t frame, int32_t place) TRANSDUCT_INLINE_LAMBDA {
      write_progression(offsets_ + i, cells, start + frame * to_frame + place * to_row, to_row);
    };
    batch_.add(run, note, [&] { score_batch(); });
  }

  void finish() {
    batch_.finish([&] { score_batch(); });
  }

 private:
  RowList<const Element> rows_from(int i) const {
    return {static_cast<const Element*>(job_.logits), offsets_ + i};
  }

  [[gnu::noinline]] void score_batch() {
    const Problem& p = job_.problem;
    for (int i = 0; i < batch_.count; i += count) normalise(i);
    read_arcs();
    // In doubles: rounding a score of -10 to float would cost more than all other steps together.
    for (int i = 0; i < batch_.count; i += count) widen_rows(i);
    for (int i = 0; i < batch_.count; i += lanes<double>) {
      store(log_sums_ + i, p.fused_log_softmax ? log1p(load(rests_ + i)) : Doubles{});
    }
    Doubles nan_if_bad{};
    for (int i = 0; i < batch_.count; i += lanes<double>) {
      const auto duration_logits = [&](int32_t j) TRANSDUCT_INLINE_LAMBDA {
        return read_column(rows_from(i).shifted(p.duration_column(j) * strides_.symbol),
                           batch_.lanes_from<double>(i));
      };
      const TokenLogits<Doubles> tokens{load(blanks_ + i), load(labels_ + i),
                                        p.fused_log_softmax ? load(largest_ + i) : Doubles{},
                                        load(log_sums_ + i)};
      const ArcWriter writer{job_, batch_, i};
      const Doubles met = score_arcs<Math>(p, tokens, writer.earliness(), duration_logits, writer);
      nan_if_bad += writer.of_cells(met + load(rests_ + i));
    }
    note_not_finite(batch_.utterance(), nan_if_bad);
  }

  /// Finds the normalisers of a vector's worth of rows from entry i on, and keeps them for
  /// backward.
  TRANSDUCT_INLINE void normalise(int i) {
    const int rows = batch_.lanes_from<Real>(i);
    Normalisers<Real> found = tokens_(rows_from(i), rows);
    if (job_.problem.variant.hat) found.add(past_blank_(rows_from(i), rows));
    found.rest = max(Vector<Real>{}, found.rest);  // A row of -inf has no terms.
    batch_.write(static_cast<Real*>(job_.largest), i, found.largest);
    batch_.write(static_cast<Real*>(job_.rest), i, found.rest);
    normalisers_[i / count] = found;
  }

  TRANSDUCT_INLINE void read_arcs() {
    const RowList<const Element> rows = rows_from(0);
    const int64_t stride = strides_.symbol, blank = job_.problem.blank * stride;
    for (int i = 0, end = batch_.count; i < end; ++i) {
      blank_logits_[i] = rows[i][blank];
      label_logits_[i] = rows[i][batch_.labels[i] * stride];
    }
  }

  /// Converts to doubles what has been read of a vector's worth of rows from entry i on.
  TRANSDUCT_INLINE void widen_rows(int i) {
    const Normalisers<Real>& normalisers = normalisers_[i / count];
    const Vector<Real> at_blank = load(blank_logits_ + i), at_label = load(label_logits_ + i);
    TRANSDUCT_UNROLL for (int lane = 0; lane < count; lane += lanes<double>) {
      store(blanks_ + i + lane, to_doubles(at_blank, lane));
      store(labels_ + i + lane, to_doubles(at_label, lane));
      store(largest_ + i + lane, to_doubles(normalisers.largest, lane));
      store(rests_ + i + lane, to_doubles(normalisers.rest, lane));
    }
    if constexpr (std::is_same_v<Real, float>) {
      if (!job_.problem.variant.hat) refine_split_rows(i, normalisers, min(at_blank, at_label));
    }
  }

  /// Replaces `rests_` by a more exact sum for the rows that are split: see `split_floor`. `lesser`
  /// is the smaller of the two arcs' logits.
  TRANSDUCT_INLINE void refine_split_rows(int first, const Normalisers<float>& normalisers,
                                          Floats lesser) {
    if (!any(normalisers.rest < split_ratio)) return;
    const Floats term = exp(min(Floats{}, lesser - normalisers.largest));
    const auto split = (term > split_floor) & (normalisers.rest < split_ratio * term);
    if (!any(split)) return;
    const int32_t blank = job_.problem.blank;
    const int32_t* labels = batch_.labels + first;
    for (int i = 0; i < batch_.lanes_from<float>(first); ++i) {
      if (split[i] == 0 || labels[i] == blank) continue;
      const float largest = normalisers.largest[i];
      rests_[first + i] = tokens_.sum_without(rows_from(first)[i], largest, blank, labels[i]) +
                          __builtin_exp(static_cast<double>(lesser[i]) - largest);
    }
  }

  const LossJob& job_;
  Strides strides_;
  CellBatch batch_;
  // HAT's softmax leaves out blank, so it is made of the tokens before it and of those after it.
  ColumnsNormaliser<Element> tokens_, past_blank_;

  // For the batch's cells.
  Normalisers<Real> normalisers_[most_cells_in_batch / count];
  BatchArray<int64_t> offsets_;  // Of their rows in the logits.
  BatchArray<double> blanks_, labels_, largest_, rests_, log_sums_;
  BatchArray<Element> blank_logits_ = {}, label_logits_ = {};
};

inline void scores(const LossJob& job, int64_t first, int64_t end) {
  visit_element(job.in.dtype, [&]<class Element>(Element) {
    Scorer<Element> scorer(job);
    for_each_run(job, first, end, scorer);
    scorer.finish();
  });
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
