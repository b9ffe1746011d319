// One read of the logits and one write of the gradient, which may be the same memory.
#pragma once

#include "kernels/cpu/math.hpp"
#include "kernels/cpu/rows.hpp"
#include "lattice/cpu/runs.hpp"
#include "lattice/flows.hpp"
#include "loss/job.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// Writes the gradient of runs of rows: first every symbol as if no arc used it, then blank, the
/// label and the durations over that. For `dense`, see `Row`.
template <class In, class Out, bool dense>
class GradientWriter {
 public:
  using Real = RealOf<In>;
  using V = Vector<Real>;
  using Logits = Row<const In, Real, dense>;
  using Gradient = Row<Out, Real, dense>;
  static constexpr int count = lanes<Real>;

  explicit GradientWriter(const LossJob& job)
      : job_(job),
        in_(job.in.strides),
        out_(job.out.strides),
        last_(job.problem.symbols - count),
        in_ahead_(prefetch_distance(in_.label, job.problem.symbols, sizeof(In))),
        out_ahead_(prefetch_distance(out_.label, job.problem.symbols, sizeof(Out))),
        clamp_(splat(static_cast<Real>(job.problem.clamp))) {}

  void operator()(const Run& run) const {
    const Utterance& utterance = job_.workspace.utterances[run.b];
    Out* out =
        static_cast<Out*>(job_.gradient) + job_.offset_of(out_, run.row, run.b, run.t, run.place);
    const auto fill_rows = [&](int32_t first, int32_t end, bool are_cells) {
      const V value =
          utterance.gradient_is_nan(are_cells) ? splat(static_cast<Real>(not_a_number)) : V{};
      for (int32_t u = first; u < end; ++u) {
        fill({out + (u - run.u) * out_.label, out_.symbol}, value);
      }
    };
    fill_rows(run.u, run.cells_begin, false);
    if (utterance.state != State::ordinary) {
      fill_rows(run.cells_begin, run.cells_end, true);
    } else if (run.cells_begin < run.cells_end) {
      write_cells(run, out);
    }
    fill_rows(run.cells_end, run.end, false);
  }

 private:
  /// What a row's gradient is made from, for a group of cells.
  struct Group {
    int rows;
    const In* in;
    Out* out;
    const int32_t* labels;
    Flows<V> flows;
    V largest, rest;
    V scale;                   // The upstream gradient, or 0 for a negligible row.
    decltype(V{} < V{}) kept;  // The rows that are not negligible.
  };

  /// A row's gradient is min(exp(logit - largest) * weight, clamp) * scale. A negligible row has
  /// a weight and scale of 0, so that it is the same whether or not it is computed.
  struct Factors {
    Real largest[count], weight[count], scale[count];
  };

  /// A NaN becomes the standard one, whose low bits are clear, as rounding to 16 bits needs.
  TRANSDUCT_INLINE V upstream(int64_t b) const {
    const Real factor = job_.upstream ? static_cast<const Real*>(job_.upstream)[b] : 1;
    return splat(__builtin_isnan(factor) ? static_cast<Real>(not_a_number) : factor);
  }

  void write_cells(const Run& run, Out* out) const {
    const Problem& p = job_.problem;
    const Workspace& w = job_.workspace;
    const Utterance& utterance = w.utterances[run.b];
    const auto* in =
        static_cast<const In*>(job_.logits) + job_.offset_of(in_, run.row, run.b, run.t, run.place);
    const V scale = upstream(run.b);
    const bool has_general_arcs = p.variant.has_general_arcs();
    const auto negligible =
        static_cast<Real>(p.fused_log_softmax ? job_.negligible_occupancy() : -1);
    const double* const blank_arcs = w.arcs(0);
    const double* const label_arcs = w.arcs(1);
    const auto label_weight = static_cast<Real>(has_general_arcs ? 1 : p.variant.label_weight);
    prefetch_arcs(job_, utterance, run);
    SlotCursor cursor(utterance, run.t, run.cells_begin);
    for (int32_t u = run.cells_begin; u < run.cells_end; u += count) {
      const int rows = run.cells_end - u < count ? run.cells_end - u : count;
      Real blank[count] = {}, label[count] = {}, others[count] = {};
      if (has_general_arcs) {
        cursor.for_next(rows, [&](int i, int64_t slot) {
          const Flows<double> flows = flows_at(job_, utterance, run.t, u + i, slot);
          blank[i] = static_cast<Real>(flows.blank);
          label[i] = static_cast<Real>(flows.label);
          others[i] = static_cast<Real>(flows.others);
        });
      } else {
        cursor.for_next(rows, [&](int i, int64_t slot) TRANSDUCT_INLINE_LAMBDA {
          blank[i] = static_cast<Real>(blank_arcs[slot]);
          label[i] = static_cast<Real>(label_arcs[slot]);
        });
      }
      const Flows<V> flows{load(blank), load(label) * label_weight, load(others)};
      const auto kept = flows.total() > negligible;
      const int64_t cell = utterance.cell(run.t, u);
      const Group group{rows,
                        in + (u - run.u) * in_.label,
                        out + (u - run.u) * out_.label,
                        w.labels_of(run.b) + u,
                        flows,
                        load_first(static_cast<const Real*>(job_.largest) + cell, rows),
                        load_first(static_cast<const Real*>(job_.rest) + cell, rows),
                        kept ? scale : V{},
                        kept};
      const bool any_kept = write_group(group);
      if (any_kept && p.variant.kind != Durations::none) {
        write_durations(group, cell, cursor);
      }
      cursor.advance(count);
    }
  }

  /// Returns false if the rows are all negligible, and so all zero.
  TRANSDUCT_INLINE bool write_group(const Group& group) const {
    const Problem& p = job_.problem;
    const V weight =
        p.fused_log_softmax ? (group.kept ? row_weight(p, group.flows, group.rest) : V{}) : V{};
    In blank_logits[count] = {}, label_logits[count] = {};
    const auto read_arcs = [&](int r) TRANSDUCT_INLINE_LAMBDA {
      const Logits logits{group.in + r * in_.label, in_.symbol};
      blank_logits[r] = logits[p.blank];
      label_logits[r] = logits[group.labels[r]];
    };
    if (!dense && last_ < 0) {
      for (int i = 0; i < group.rows; ++i) read_arcs(i);
      write_columns(group, weight);
    } else {
      Factors factors;
      Real wanted[count];
      store(factors.largest, group.largest);
      store(factors.weight, weight);
      store(factors.scale, weight != 0 ? group.scale : V{});
      store(wanted, group.kept ? splat(Real{1}) : V{});
      bool any = !p.fused_log_softmax;
      for_rows_abreast<dense, Real>(group.rows, [&](int i, auto n) TRANSDUCT_INLINE_LAMBDA {
        const int end = i + decltype(n)::value;
        Real kept = 0;
        TRANSDUCT_UNROLL for (int r = i; r < end; ++r) kept += wanted[r];
        if (kept == 0 || !p.fused_log_softmax) {
          for (int r = i; r < end; ++r) fill({group.out + r * out_.label, out_.symbol}, V{});
          return;
        }
        any = true;
        TRANSDUCT_UNROLL for (int r = i; r < end; ++r) read_arcs(r);
        write_rows(group.in, group.out, i, n, factors);
      });
      if (!any) return false;
    }
    write_arcs(group, {load(blank_logits), load(label_logits)});
    return true;
  }

  /// Rows that are shorter than a vector would leave most of its lanes idle.
  void write_columns(const Group& group, V weight) const {
    for (int64_t v = 0; v < last_ + count; ++v) {
      V value{};
      if (job_.problem.fused_log_softmax) {
        const V logits = load_column(group.in + v * in_.symbol, in_.label, group.rows);
        value = weight != 0 ? min(clamp_, exp(logits - group.largest) * weight) * group.scale : V{};
      }
      store_column(group.out + v * out_.symbol, out_.label, group.rows, value);
    }
  }

  TRANSDUCT_INLINE void write_arcs(const Group& group, AtArcs<V> logits) const {
    const int32_t blank = job_.problem.blank;
    const auto label_is_blank = load_as<Real>(group.labels, group.rows) == static_cast<Real>(blank);
    const AtArcs<V> values = gradient_at_arcs<Math>(job_.problem, group.flows, logits,
                                                    group.largest, group.rest, label_is_blank);
    Out at_blank[count], at_label[count];
    store(at_blank, group.kept ? max(-clamp_, min(clamp_, values.blank)) * group.scale : V{});
    store(at_label, group.kept ? max(-clamp_, min(clamp_, values.label)) * group.scale : V{});
    for (int i = 0; i < group.rows; ++i) {
      const Gradient gradient{group.out + i * out_.label, out_.symbol};
      gradient[group.labels[i]] = at_label[i];
      gradient[blank] = at_blank[i];
    }
  }

  [[gnu::noinline]] void write_durations(const Group& group, int64_t cell,
                                         SlotCursor cursor) const {
    const Problem& p = job_.problem;
    const int rows = p.variant.is_timed() ? group.rows : 0;  // If not, the gradient is zero.
    double occupancy[count];
    cursor.for_next(rows,
                    [&](int i, int64_t slot) { occupancy[i] = duration_occupancy(job_, slot); });
    for (int32_t j = 0; j < p.variant.duration_count; ++j) {
      Real values[count] = {};
      cursor.for_next(rows, [&](int i, int64_t slot) {
        values[i] = static_cast<Real>(gradient_at_duration(job_, cell + i, slot, j, occupancy[i]));
      });
      store_column(group.out + p.duration_column(j) * out_.symbol, out_.label, group.rows,
                   group.kept ? load(values) * group.scale : V{});
    }
  }

  template <int n>
  TRANSDUCT_INLINE void write_rows(const In* in, Out* out, int i, Count<n>,
                                   const Factors& factors) const {
    // Local copies stay in registers across the stores.
    const V clamp = clamp_;
    const int64_t last = last_, in_ahead = in_ahead_, out_ahead = out_ahead_;
    Logits logits[n];
    Gradient gradient[n];
    V largest[n], weight[n], scale[n], tail[n];
    const auto value = [&](int r, int64_t v) TRANSDUCT_INLINE_LAMBDA {
      return min(clamp, exp(logits[r].load_at(v) - largest[r]) * weight[r]) * scale[r];
    };
    TRANSDUCT_UNROLL for (int r = 0; r < n; ++r) {
      logits[r] = {in + (i + r) * in_.label, in_.symbol};
      gradient[r] = {out + (i + r) * out_.label, out_.symbol};
      largest[r] = splat(factors.largest[i + r]);
      weight[r] = splat(factors.weight[i + r]);
      scale[r] = splat(factors.scale[i + r]);
      prefetch(&logits[r][last + count - 1], in_ahead);
      prefetch(&gradient[r][last + count - 1], out_ahead);
      tail[r] =
          value(r, last);  // Read first: it overlaps the vector before, which may be overwritten.
    }
    for (int64_t v = 0; v < last; v += count) {
      V values[n];
      TRANSDUCT_UNROLL for (int r = 0; r < n; ++r) {
        prefetch(&logits[r][v], in_ahead);
        prefetch(&gradient[r][v], out_ahead);
        values[r] = value(r, v);
      }
      TRANSDUCT_UNROLL for (int r = 0; r < n; ++r) gradient[r].store_at(v, values[r]);
    }
    TRANSDUCT_UNROLL for (int r = 0; r < n; ++r) gradient[r].store_at(last, tail[r]);
  }

  TRANSDUCT_INLINE void fill(Gradient gradient, V value) const {
    const int64_t last = last_, ahead = out_ahead_;
    for (int64_t v = 0; v < last; v += count) {
      prefetch(&gradient[v], ahead);
      gradient.store_at(v, value);
    }
    prefetch(&gradient[last + count - 1], ahead);
    gradient.store_at(last, value);
  }

  const LossJob& job_;
  Strides in_, out_;
  int64_t last_;  // Where a row's last vector starts.
  int64_t in_ahead_, out_ahead_;
  V clamp_;
};

inline void gradient(const LossJob& job, int64_t first, int64_t end) {
  const Problem& p = job.problem;
  visit_elements(job.in.dtype, job.out.dtype, [&]<class In, class Out>(In, Out) {
    if (job.in.strides.symbol == 1 && job.out.strides.symbol == 1 &&
        p.symbols >= lanes<RealOf<In>>) {
      for_each_run(job, first, end, GradientWriter<In, Out, true>(job));
    } else {
      for_each_run(job, first, end, GradientWriter<In, Out, false>(job));
    }
  });
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
