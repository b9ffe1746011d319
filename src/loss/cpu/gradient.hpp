// One read of the logits and one write of the gradient, which may be the same memory.
#pragma once

#include "kernels/cpu/math.hpp"
#include "kernels/cpu/rows.hpp"
#include "lattice/cpu/cell_batch.hpp"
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
  static constexpr int64_t short_row = 4 * count;

  explicit GradientWriter(const LossJob& job)
      : job_(job),
        in_(job.in.strides),
        out_(job.out.strides),
        last_(job.problem.symbols - count),
        in_ahead_(prefetch_distance(in_.label, job.problem.symbols, sizeof(In))),
        out_ahead_(prefetch_distance(out_.label, job.problem.symbols, sizeof(Out))),
        clamp_(splat(static_cast<Real>(job.problem.clamp))),
        batch_(job, batch_capacity(job.problem.symbols * sizeof(In))) {}

  TRANSDUCT_INLINE void operator()(const Run& run) {
    const Utterance& utterance = job_.workspace.utterances[run.b];
    const int64_t in_start = job_.offset_of(in_, run.row, run.b, run.t, run.place);
    const int64_t out_start = job_.offset_of(out_, run.row, run.b, run.t, run.place);
    Out* out = static_cast<Out*>(job_.gradient) + out_start;
    const auto note = [&](int i, int32_t u, int cells) TRANSDUCT_INLINE_LAMBDA {
      write_progression(in_offsets_ + i, cells, in_start + (u - run.u) * in_.label, in_.label);
      write_progression(out_offsets_ + i, cells, out_start + (u - run.u) * out_.label, out_.label);
    };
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
      batch_.add(run, note, [&] { write_batch(); });
    }
    fill_rows(run.cells_end, run.end, false);
  }

  void finish() {
    batch_.finish([&] { write_batch(); });
  }

 private:
  /// What the gradient is made from, for a vector's worth of the batch's cells.
  struct Group {
    Flows<V> flows;
    V largest, rest;
    V scale;                   // The upstream gradient, or 0 for a negligible row.
    decltype(V{} < V{}) kept;  // The rows that are not negligible.
    bool any_kept;
  };

  RowList<const In> logits_from(int i) const {
    return {static_cast<const In*>(job_.logits), in_offsets_ + i};
  }
  RowList<Out> gradient_from(int i) const {
    return {static_cast<Out*>(job_.gradient), out_offsets_ + i};
  }

  /// A NaN becomes the standard one, whose low bits are clear, as rounding to 16 bits needs.
  TRANSDUCT_INLINE V upstream(int64_t b) const {
    const Real factor = job_.upstream ? static_cast<const Real*>(job_.upstream)[b] : 1;
    return splat(__builtin_isnan(factor) ? static_cast<Real>(not_a_number) : factor);
  }

  [[gnu::noinline]] void write_batch() {
    read_flows();
    for (int i = 0; i < batch_.count; i += count) weigh_group(i);
    for (int i = 0; i < batch_.count; i += count) write_group(i);
    for (int i = 0; i < batch_.count; i += count) {
      if (!groups_[i / count].any_kept) continue;
      write_arcs(i);
      if (job_.problem.variant.kind != Durations::none) write_durations(i);
    }
  }

  TRANSDUCT_INLINE void read_flows() {
    const int end = batch_.count;
    if (job_.problem.variant.has_general_arcs()) {
      for (int i = 0; i < end; ++i) {
        const Flows<double> flows =
            flows_at(job_, batch_.utterance(), batch_.t[i], batch_.u[i], batch_.slots[i]);
        blank_flows_[i] = static_cast<Real>(flows.blank);
        label_flows_[i] = static_cast<Real>(flows.label);
        other_flows_[i] = static_cast<Real>(flows.others);
      }
      return;
    }
    const double* const blank_arcs = job_.workspace.arcs(0);
    const double* const label_arcs = job_.workspace.arcs(1);
    for (int i = 0; i < end; ++i) {
      blank_flows_[i] = static_cast<Real>(blank_arcs[batch_.slots[i]]);
      label_flows_[i] = static_cast<Real>(label_arcs[batch_.slots[i]]);
    }
  }

  /// Fills the group that starts at entry i, and its rows' factors.
  TRANSDUCT_INLINE void weigh_group(int i) {
    const Problem& p = job_.problem;
    const auto label_weight =
        static_cast<Real>(p.variant.has_general_arcs() ? 1 : p.variant.label_weight);
    const auto negligible =
        static_cast<Real>(p.fused_log_softmax ? job_.negligible_occupancy() : -1);
    const auto read = [&](const void* address) TRANSDUCT_INLINE_LAMBDA {
      const auto* reals = static_cast<const Real*>(address);
      prefetch(reals + batch_.cell(i), 2 * most_cells_in_batch * sizeof(Real));
      return batch_.read(reals, i);
    };
    Group& group = groups_[i / count];
    group.flows = {load(blank_flows_ + i), load(label_flows_ + i) * label_weight,
                   load(other_flows_ + i)};
    group.kept = group.flows.total() > negligible;
    group.largest = read(job_.largest);
    group.rest = read(job_.rest);
    group.scale = group.kept ? upstream(batch_.b) : V{};
    const V weight =
        p.fused_log_softmax ? (group.kept ? row_weight(p, group.flows, group.rest) : V{}) : V{};
    store(largest_ + i, group.largest);
    store(weights_ + i, weight);
    store(scales_ + i, weight != 0 ? group.scale : V{});
    store(wanted_ + i, group.kept ? splat(Real{1}) : V{});
  }

  /// Writes the rows of the group that starts at entry `first`, and keeps their arcs' logits.
  TRANSDUCT_INLINE void write_group(int first) {
    const int rows = batch_.lanes_from<Real>(first);
    const RowList<const In> in = logits_from(0);
    const RowList<Out> out = gradient_from(0);
    const int64_t blank = job_.problem.blank;
    const bool has_softmax = job_.problem.fused_log_softmax;
    const auto read_arcs = [&](int r) TRANSDUCT_INLINE_LAMBDA {
      const Logits logits{in[r], in_.symbol};
      blank_logits_[r] = logits[blank];
      label_logits_[r] = logits[batch_.labels[r]];
    };
    bool any_kept = !has_softmax;
    if (!dense && last_ < 0) {
      for (int r = first; r < first + rows; ++r) read_arcs(r);
      write_columns(first, rows);
      any_kept = true;
    } else {
      for_rows_abreast<dense, Real>(rows, [&](int lane, auto n) TRANSDUCT_INLINE_LAMBDA {
        const int i = first + lane, end = i + decltype(n)::value;
        Real kept = 0;
        TRANSDUCT_UNROLL for (int r = i; r < end; ++r) kept += wanted_[r];
        if (kept == 0 || !has_softmax) {
          for (int r = i; r < end; ++r) {
            // The rows that are skipped can't fetch for those ahead, which may be kept.
            if (last_ < short_row) prefetch_row(in[r]);
            fill({out[r], out_.symbol}, V{});
          }
          return;
        }
        any_kept = true;
        TRANSDUCT_UNROLL for (int r = i; r < end; ++r) read_arcs(r);
        write_rows(in, out, i, n);
      });
    }
    groups_[first / count].any_kept = any_kept;
  }

  TRANSDUCT_INLINE void prefetch_row(const In* row) const {
    for (int64_t v = 0; v < last_ + count; v += count) prefetch(row + v, in_ahead_);
  }

  /// Rows that are shorter than a vector would leave most of its lanes idle.
  void write_columns(int first, int rows) const {
    const Group& group = groups_[first / count];
    const V weight = load(weights_ + first);
    for (int64_t v = 0; v < last_ + count; ++v) {
      V value{};
      if (job_.problem.fused_log_softmax) {
        const V logits = load_column(logits_from(first).shifted(v * in_.symbol), rows);
        value = weight != 0 ? min(clamp_, exp(logits - group.largest) * weight) * group.scale : V{};
      }
      store_column(gradient_from(first).shifted(v * out_.symbol), rows, value);
    }
  }

  TRANSDUCT_INLINE void write_arcs(int first) const {
    const Group& group = groups_[first / count];
    const int32_t blank = job_.problem.blank;
    const int32_t* labels = batch_.labels + first;
    const auto label_is_blank = load_as<Real>(labels, lanes<int32_t>) == static_cast<Real>(blank);
    const AtArcs<V> logits{load(blank_logits_ + first), load(label_logits_ + first)};
    const AtArcs<V> values = gradient_at_arcs<Math>(job_.problem, group.flows, logits,
                                                    group.largest, group.rest, label_is_blank);
    Out at_blank[count], at_label[count];
    store(at_blank, group.kept ? max(-clamp_, min(clamp_, values.blank)) * group.scale : V{});
    store(at_label, group.kept ? max(-clamp_, min(clamp_, values.label)) * group.scale : V{});
    const RowList<Out> out = gradient_from(first);
    for (int i = 0, rows = batch_.lanes_from<Real>(first); i < rows; ++i) {
      const Gradient gradient{out[i], out_.symbol};
      gradient[labels[i]] = at_label[i];
      gradient[blank] = at_blank[i];
    }
  }

  [[gnu::noinline]] void write_durations(int first) const {
    const Problem& p = job_.problem;
    const Group& group = groups_[first / count];
    const int rows = batch_.lanes_from<Real>(first);
    const int timed_rows = p.variant.is_timed() ? rows : 0;  // The others' gradient is zero.
    const int64_t* slots = batch_.slots + first;
    double occupancy[count];
    int64_t cells[count];
    for (int i = 0; i < timed_rows; ++i) {
      occupancy[i] = duration_occupancy(job_, slots[i]);
      cells[i] = batch_.cell(first + i);
    }
    for (int32_t j = 0; j < p.variant.duration_count; ++j) {
      Real values[count] = {};
      for (int i = 0; i < timed_rows; ++i) {
        values[i] =
            static_cast<Real>(gradient_at_duration(job_, cells[i], slots[i], j, occupancy[i]));
      }
      store_column(gradient_from(first).shifted(p.duration_column(j) * out_.symbol), rows,
                   group.kept ? load(values) * group.scale : V{});
    }
  }

  template <int n>
  TRANSDUCT_INLINE void write_rows(RowList<const In> in, RowList<Out> out, int i, Count<n>) const {
    // Local copies stay in registers across the stores.
    const V clamp = clamp_;
    const int64_t last = last_, in_ahead = in_ahead_, out_ahead = out_ahead_;
    Logits logits[n];
    Gradient gradient[n];
    V largest[n], weight[n], scale[n], head[n], tail[n];
    const auto value = [&](int r, int64_t v) TRANSDUCT_INLINE_LAMBDA {
      return min(clamp, exp(logits[r].load_at(v) - largest[r]) * weight[r]) * scale[r];
    };
    TRANSDUCT_UNROLL for (int r = 0; r < n; ++r) {
      logits[r] = {in[i + r], in_.symbol};
      gradient[r] = {out[i + r], out_.symbol};
      largest[r] = splat(largest_[i + r]);
      weight[r] = splat(weights_[i + r]);
      scale[r] = splat(scales_[i + r]);
      prefetch(&logits[r][last + count - 1], in_ahead);
      prefetch(&gradient[r][last + count - 1], out_ahead);
      prefetch(&logits[r][0], in_ahead);
      prefetch(&gradient[r][0], out_ahead);
      // The last vector is read first: it overlaps the one before, which may be overwritten. The
      // first goes with it, so that a row of two vectors runs no loop.
      tail[r] = value(r, last);
      head[r] = value(r, 0);
    }
    TRANSDUCT_UNROLL for (int r = 0; r < n; ++r) gradient[r].store_at(0, head[r]);
    for (int64_t v = count; v < last; v += count) {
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
  CellBatch batch_;

  // For the batch's cells.
  Group groups_[most_cells_in_batch / count];
  BatchArray<int64_t> in_offsets_, out_offsets_;
  BatchArray<Real> blank_flows_ = {}, label_flows_ = {}, other_flows_ = {};
  // A row's gradient is min(exp(logit - largest) * weight, clamp) * scale. A negligible row has a
  // weight and a scale of 0, so that it is the same whether or not it is computed.
  BatchArray<Real> largest_, weights_, scales_;
  BatchArray<Real> wanted_;  // 0 for a negligible row, and else 1.
  BatchArray<In> blank_logits_ = {}, label_logits_ = {};
};

inline void gradient(const LossJob& job, int64_t first, int64_t end) {
  const Problem& p = job.problem;
  const auto write_with = [&](auto&& writer) {
    for_each_run(job, first, end, writer);
    writer.finish();
  };
  visit_elements(job.in.dtype, job.out.dtype, [&]<class In, class Out>(In, Out) {
    if (job.in.strides.symbol == 1 && job.out.strides.symbol == 1 &&
        p.symbols >= lanes<RealOf<In>>) {
      write_with(GradientWriter<In, Out, true>(job));
    } else {
      write_with(GradientWriter<In, Out, false>(job));
    }
  });
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
