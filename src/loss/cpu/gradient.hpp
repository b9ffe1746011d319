// One read of the logits and one write of the gradient, which may be the same memory.
#pragma once

#include "kernels/cpu/math.hpp"
#include "kernels/cpu/reduce.hpp"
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
  using Mask = decltype(V{} < V{});
  using Logits = Row<const In, Real, dense>;
  using Gradient = Row<Out, Real, dense>;
  static constexpr int count = lanes<Real>;
  static constexpr int64_t short_row = 4 * count;

  explicit GradientWriter(const LossJob& job)
      : job_(job),
        in_(job.in.strides),
        out_(job.out.strides),
        shape_{job.problem.symbols - count,
               prefetch_distance(in_.label, job.problem.symbols, sizeof(In)),
               prefetch_distance(out_.label, job.problem.symbols, sizeof(Out)),
               splat(static_cast<Real>(job.problem.clamp))},
        batch_(job, batch_capacity(job.problem.symbols * sizeof(In))) {}

  TRANSDUCT_INLINE void operator()(const Run& run) {
    const Utterance& utterance = job_.workspace.utterances[run.b];
    const int64_t in_start = job_.offset_of(in_, run.row, run.b, run.t, run.place);
    const int64_t out_start = job_.offset_of(out_, run.row, run.b, run.t, run.place);
    const int64_t in_frame = job_.frame_stride(in_, run.end - run.u), in_row = in_.label;
    const int64_t out_frame = job_.frame_stride(out_, run.end - run.u), out_row = out_.label;
    const auto note = [&](int i, int cells, int32_t frame, int32_t place) TRANSDUCT_INLINE_LAMBDA {
      write_progression(in_offsets_ + i, cells, in_start + frame * in_frame + place * in_row,
                        in_row);
      write_progression(out_offsets_ + i, cells, out_start + frame * out_frame + place * out_row,
                        out_row);
    };
    const auto fill_rows = [&](int32_t first, int32_t end, bool are_cells) {
      const V value =
          utterance.gradient_is_nan(are_cells) ? splat(static_cast<Real>(not_a_number)) : V{};
      for (int32_t frame = 0; first < end && frame < run.frames; ++frame) {
        Out* out = static_cast<Out*>(job_.gradient) + out_start + frame * out_frame;
        if (dense && out_row == job_.problem.symbols && !utterance.gradient_is_nan(are_cells)) {
          std::memset(out + (first - run.u) * out_row, 0, (end - first) * out_row * sizeof(Out));
          continue;
        }
        for (int32_t u = first; u < end; ++u) {
          fill(shape_, {out + (u - run.u) * out_row, out_.symbol}, value);
        }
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
  /// What all rows share. A loop takes a copy, which stays in registers across its stores.
  struct Shape {
    int64_t last;                 // Where a row's last vector starts.
    int64_t in_ahead, out_ahead;  // See `prefetch_distance`.
    V clamp;
  };

  /// What the gradient is made from, for a vector's worth of the batch's cells.
  struct Group {
    Flows<V> flows;
    V largest, rest;
    V scale;    // The upstream gradient, or 0 for a negligible row.
    Mask kept;  // The rows that are not negligible.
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
    if (!dense && shape_.last < 0) {
      for (int i = 0; i < batch_.count; i += count) write_columns(i);
    } else if (job_.problem.clamp < infinity) {
      write_rows<true>();
    } else {
      write_rows<false>();
    }
    for (int i = 0; i < batch_.count; i += count) {
      if (!any(reinterpret<Vector<int32_t>>(groups_[i / count].kept))) continue;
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
    const V scale = weight != 0 ? group.scale : V{};
    store(weights_ + i, p.clamp < infinity ? weight : weight * scale);
    store(scales_ + i, scale);
    store_bytes(wanted_ + i, p.fused_log_softmax ? group.kept : Mask{});
  }

  /// The gradient at symbols that no arc uses. Without a clamp, `weight` includes the scale.
  template <bool clamps>
  TRANSDUCT_INLINE static V softmax_term(V logits, V largest, V weight, V clamp, V scale) {
    const V term = exp(logits - largest) * weight;
    return clamps ? min(clamp, term) * scale : term;
  }

  /// Writes the batch's rows, and keeps their arcs' logits. Long rows go side by side. Short ones
  /// need not, since the CPU overlaps them by itself.
  template <bool clamps>
  [[gnu::noinline]] void write_rows() {
    const Shape shape = shape_;
    const RowList<const In> in = logits_from(0);
    const RowList<Out> out = gradient_from(0);
    const int end = batch_.count;
    int i = 0;
    // Rows that go side by side must be in one group. If one is kept, all are computed, which can
    // leave NaN at HAT's blank or at TDT's durations, and only a group with a kept row has those
    // columns written again.
    if constexpr (dense && count % abreast == 0) {
      for (; shape.last >= short_row && i + abreast <= end; i += abreast) {
        write_abreast<clamps, abreast>(shape, in, out, i);
      }
    }
    for (; i < end; ++i) write_abreast<clamps, 1>(shape, in, out, i);
  }

  /// Rows that are shorter than a vector would leave most of its lanes idle.
  void write_columns(int first) {
    const int rows = batch_.lanes_from<Real>(first);
    for (int r = first; r < first + rows; ++r) read_arcs({logits_from(0)[r], in_.symbol}, r);
    const Group& group = groups_[first / count];
    const V weight = load(weights_ + first), scale = load(scales_ + first);
    const bool clamps = job_.problem.clamp < infinity;
    for (int64_t v = 0; v < shape_.last + count; ++v) {
      V value{};
      if (job_.problem.fused_log_softmax) {
        const V logits = load_column(logits_from(first).shifted(v * in_.symbol), rows);
        value = clamps ? softmax_term<true>(logits, group.largest, weight, shape_.clamp, scale)
                       : softmax_term<false>(logits, group.largest, weight, shape_.clamp, scale);
      }
      store_column(gradient_from(first).shifted(v * out_.symbol), rows, weight != 0 ? value : V{});
    }
  }

  TRANSDUCT_INLINE void read_arcs(Logits logits, int i) {
    blank_logits_[i] = logits[job_.problem.blank];
    label_logits_[i] = logits[batch_.labels[i]];
  }

  TRANSDUCT_INLINE void write_arcs(int first) const {
    const Group& group = groups_[first / count];
    const int32_t blank = job_.problem.blank;
    const int32_t* labels = batch_.labels + first;
    const auto label_is_blank = load_as<Real>(labels, lanes<int32_t>) == static_cast<Real>(blank);
    const AtArcs<V> logits{load(blank_logits_ + first), load(label_logits_ + first)};
    const AtArcs<V> values = gradient_at_arcs<Math>(job_.problem, group.flows, logits,
                                                    group.largest, group.rest, label_is_blank);
    const V clamp = shape_.clamp;
    Out at_blank[count], at_label[count];
    store(at_blank, group.kept ? max(-clamp, min(clamp, values.blank)) * group.scale : V{});
    store(at_label, group.kept ? max(-clamp, min(clamp, values.label)) * group.scale : V{});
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

  /// Writes the n rows from entry i on.
  template <bool clamps, int n>
  TRANSDUCT_INLINE void write_abreast(const Shape& shape, RowList<const In> in, RowList<Out> out,
                                      int i) {
    const int64_t last = shape.last, in_ahead = shape.in_ahead, out_ahead = shape.out_ahead;
    bool wanted = false;
    TRANSDUCT_UNROLL for (int r = i; r < i + n; ++r) wanted |= wanted_[r] != 0;
    if (!wanted) {
      for (int r = i; r < i + n; ++r) {
        // The rows that are skipped can't fetch for those ahead, which may be kept.
        for (int64_t v = 0; last < short_row && v < last + count; v += count) {
          prefetch(in[r] + v, in_ahead);
        }
        fill(shape, {out[r], out_.symbol}, V{});
      }
      return;
    }
    Logits logits[n];
    Gradient gradient[n];
    V largest[n], weight[n], scale[n], head[n], tail[n];
    const auto value = [&](int r, int64_t v) TRANSDUCT_INLINE_LAMBDA {
      return softmax_term<clamps>(logits[r].load_at(v), largest[r], weight[r], shape.clamp,
                                  scale[r]);
    };
    TRANSDUCT_UNROLL for (int r = 0; r < n; ++r) {
      logits[r] = {in[i + r], in_.symbol};
      gradient[r] = {out[i + r], out_.symbol};
      read_arcs(logits[r], i + r);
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

  TRANSDUCT_INLINE static void fill(const Shape& shape, Gradient gradient, V value) {
    const int64_t last = shape.last, ahead = shape.out_ahead;
    for (int64_t v = 0; v < last; v += count) {
      prefetch(&gradient[v], ahead);
      gradient.store_at(v, value);
    }
    prefetch(&gradient[last + count - 1], ahead);
    gradient.store_at(last, value);
  }

  const LossJob& job_;
  Strides in_, out_;
  Shape shape_;
  CellBatch batch_;

  // For the batch's cells.
  Group groups_[most_cells_in_batch / count];
  BatchArray<int64_t> in_offsets_, out_offsets_;
  BatchArray<Real> blank_flows_ = {}, label_flows_ = {}, other_flows_ = {};
  // For `softmax_term`. A negligible row has a weight and a scale of 0, so that it is the same
  // whether or not it is computed.
  BatchArray<Real> largest_, weights_, scales_;
  BatchArray<LaneOf<Mask>> wanted_;  // 0 for a row that is zero but for its arcs.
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
