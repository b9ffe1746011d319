// The softmax normalisers of a group of rows, one row to a lane.
#pragma once

#include "kernels/cpu/math.hpp"
#include "kernels/cpu/reduce.hpp"
#include "kernels/cpu/rows.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// A row's softmax is exp(logit - largest) / (1 + rest).
template <class Real>
struct Normalisers {
  Vector<Real> largest;  // The lowest finite number for a row that is all -inf.
  Vector<Real> rest;     // -1 for such a row, and NaN for one that holds NaN or +inf.

  /// Takes in other columns of the same rows.
  void add(const Normalisers& other) {
    const auto wins = other.largest > largest;
    const Normalisers high{wins ? other.largest : largest, wins ? other.rest : rest};
    const Normalisers low{wins ? largest : other.largest, wins ? rest : other.rest};
    *this = {high.largest, high.rest + (1 + low.rest) * exp(low.largest - high.largest)};
  }
};

/// Finds the normalisers of rows of one length. For `dense`, see `Row`.
template <class Element, bool dense>
class RowNormaliser {
 public:
  using Real = RealOf<Element>;
  using V = Vector<Real>;
  using Logits = Row<const Element, Real, dense>;
  using Rows = RowList<const Element>;
  static constexpr int count = lanes<Real>;

  /// `row_stride` is the usual distance between rows, and only guides prefetching.
  RowNormaliser(int64_t symbols, int64_t row_stride, int64_t symbol_stride)
      : symbol_stride_(symbol_stride),
        last_(symbols - count),
        ahead_(prefetch_distance(row_stride, symbols, sizeof(Element))),
        own_lanes_(lane_numbers<Real>() >= static_cast<Real>(-symbols & (count - 1))) {}

  TRANSDUCT_INLINE Logits row(Rows list, int i) const { return {list[i], symbol_stride_}; }

  /// Of the list's first `rows` rows; the other lanes hold nothing of use.
  [[gnu::noinline]] Normalisers<Real> operator()(Rows list, int rows) {
    if (last_ + count <= most_columns) return by_columns(list, rows);
    Real largest[count];
    if (last_ + count < short_row) {
      // Short rows share one reduction across lanes, and stay in L1 between their two passes.
      for_rows_abreast<dense, Real>(
          rows, [&](int i, auto n) TRANSDUCT_INLINE_LAMBDA { find_maxima(list, i, n); });
      store(largest, max(lowest(), reduce_each(below_, max_vectors)));
      for_rows_abreast<dense, Real>(
          rows, [&](int i, auto n) TRANSDUCT_INLINE_LAMBDA { sum_terms(list, i, n, largest); });
    } else {
      store(largest, V{});
      for_rows_abreast<dense, Real>(rows, [&](int i, auto n) {
        find_maxima(list, i, n);
        TRANSDUCT_UNROLL for (int r = i; r < i + decltype(n)::value; ++r) {
          largest[r] = max(lowest(), reduce(below_[r], max_vectors))[0];
        }
        sum_terms(list, i, n, largest);
      });
    }
    const V other_ties = reduce_each(ties_, add_vectors) - 1;
    return {load(largest), other_ties + reduce_each(below_, add_vectors)};
  }

  /// The sum of a row's terms, but for those of two symbols.
  [[gnu::noinline]] Real sum_without(const Element* start, Real largest, int32_t a,
                                     int32_t b) const {
    const Logits logits{start, symbol_stride_};
    const auto terms = [&](int64_t v) {
      const V symbols = lane_numbers<Real>() + static_cast<Real>(v);
      const auto skipped = (symbols == static_cast<Real>(a)) | (symbols == static_cast<Real>(b));
      return skipped ? V{} : exp(logits.load_at(v) - largest);
    };
    V sum = own_lanes_ ? terms(last_) : V{};
    for (int64_t v = 0; v < last_; v += count) sum += terms(v);
    return reduce(sum, add_vectors)[0];
  }

 private:
  /// The longest rows for which `by_columns` is the quicker way.
  static constexpr int64_t most_columns = 4 * count;
  /// Rows shorter than this are so small that a whole group of them fits L1.
  static constexpr int64_t short_row = 8 * count;
  /// Elements summed before the sum is set aside, which bounds the rounding error of long rows.
  static constexpr int64_t chunk = 64 * count;

  TRANSDUCT_INLINE static V lowest() { return splat(std::numeric_limits<Real>::lowest()); }

  /// Gives each row a lane, so that no lane idles and nothing is reduced across lanes.
  TRANSDUCT_INLINE Normalisers<Real> by_columns(Rows list, int rows) const {
    const int64_t symbols = last_ + count;
    // Each logit meets the largest so far, and the lesser of the two is set aside. That leaves all
    // but one largest logit in `others`, from entry 1 on. A NaN stays in one place or the other.
    V others[most_columns], top = splat(-std::numeric_limits<Real>::infinity());
    const auto meet = [&](int64_t v, V column) TRANSDUCT_INLINE_LAMBDA {
      others[v] = min(column, top);
      top = max(top, column);
    };
    for (int64_t v = 0; !dense && v < symbols; ++v) {
      meet(v, load_column(list.shifted(v * symbol_stride_), rows));
    }
    for (int64_t v = 0; dense && v < symbols; v += count) {
      const int64_t start = v < last_ ? v : last_;
      V square[count];
      TRANSDUCT_UNROLL for (int i = 0; i < count; ++i) {
        const Element* values = list[i < rows ? i : 0] + start;
        prefetch(values, ahead_);
        square[i] = load(values);
      }
      transpose(square);
      TRANSDUCT_UNROLL for (int i = 0; i < count; ++i) {
        if (start + i >= v) meet(start + i, square[i]);
      }
    }
    // Four sums take the terms in turn. One long sum would round away the many small terms that
    // follow a large one.
    const V largest = max(lowest(), top);
    V parts[4] = {};
    int64_t v = 1;
    for (; v + 4 <= symbols; v += 4) {
      TRANSDUCT_UNROLL for (int k = 0; k < 4; ++k) parts[k] += exp(others[v + k] - largest);
    }
    TRANSDUCT_UNROLL for (int k = 0; k < 3; ++k) {
      if (v + k < symbols) parts[k] += exp(others[v + k] - largest);
    }
    const V sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    // The difference is 0, or else -inf for a row of -inf, or NaN for one with NaN or +inf.
    return {largest, sum + max(splat(Real{-1}), top - largest)};
  }

  /// Leaves the lanes' maxima of rows [i, i + n) in `below_`. It fetches ahead for one of the
  /// rows and `sum_terms` for the others, so that memory is busy during both passes.
  template <int n>
  TRANSDUCT_INLINE void find_maxima(Rows list, int i, Count<n>) {
    V maxima[n];
    TRANSDUCT_UNROLL for (int r = 0; r < n; ++r) maxima[r] = row(list, i + r).load_at(last_);
    prefetch(&row(list, i)[last_ + count - 1], ahead_);
    for (int64_t v = 0; v < last_; v += count) {
      prefetch(&row(list, i)[v], ahead_);
      TRANSDUCT_UNROLL for (int r = 0; r < n; ++r) {
        maxima[r] = max(maxima[r], row(list, i + r).load_at(v));
      }
    }
    TRANSDUCT_UNROLL for (int r = 0; r < n; ++r) below_[i + r] = maxima[r];
  }

  /// Leaves in `below_` the lanes' sums of the terms below the largest, and in `ties_` the number
  /// of terms that equal it, which are exactly 1. NaN reaches `ties_`.
  template <int n>
  TRANSDUCT_INLINE void sum_terms(Rows list, int i, Count<n>, const Real* largest) {
    V top[n], below[n], all[n];
    TRANSDUCT_UNROLL for (int r = 0; r < n; ++r) {
      const Logits logits = row(list, i + r);
      if (r > 0) prefetch(&logits[last_ + count - 1], ahead_);
      top[r] = splat(largest[i + r]);
      const V difference = logits.load_at(last_) - top[r];
      all[r] = own_lanes_ ? exp(difference) : V{};
      below[r] = difference < 0 ? all[r] : V{};
    }
    for (int64_t v = 0, end = chunk;; end += chunk) {
      const int64_t stop = end < last_ ? end : last_;
      for (; v < stop; v += count) {
        TRANSDUCT_UNROLL for (int r = 0; r < n; ++r) {
          const Logits logits = row(list, i + r);
          if (r > 0) prefetch(&logits[v], ahead_);
          const V difference = logits.load_at(v) - top[r];
          const V term = exp(difference);
          all[r] += term;
          below[r] = difference < 0 ? below[r] + term : below[r];
        }
      }
      TRANSDUCT_UNROLL for (int r = 0; r < n; ++r) {
        const V ties = round_small(all[r] - below[r]);
        below_[i + r] = end == chunk ? below[r] : below_[i + r] + below[r];
        ties_[i + r] = end == chunk ? ties : ties_[i + r] + ties;
        all[r] = V{};
        below[r] = V{};
      }
      if (v >= last_) return;
    }
  }

  int64_t symbol_stride_;
  int64_t last_;  // Where a row's last vector starts.
  int64_t ahead_;
  decltype(V{} < V{}) own_lanes_;  // Of the last vector: those that no other vector has.
  V below_[count] = {}, ties_[count] = {};
};

/// The normalisers of columns [first, end) of any rows.
template <class Element>
class ColumnsNormaliser {
 public:
  using Real = RealOf<Element>;

  ColumnsNormaliser(int64_t first, int64_t end, int64_t row_stride, int64_t symbol_stride)
      : offset_(first * symbol_stride),
        is_dense_(symbol_stride == 1 && end - first >= lanes<Real>),
        dense_(end - first, row_stride, symbol_stride),
        any_(end - first, row_stride, symbol_stride) {}

  TRANSDUCT_INLINE Normalisers<Real> operator()(RowList<const Element> list, int rows) {
    return is_dense_ ? dense_(list.shifted(offset_), rows) : any_(list.shifted(offset_), rows);
  }

  /// The sum of a row's terms, but for those of two of these columns, counted from the first.
  Real sum_without(const Element* row, Real largest, int32_t a, int32_t b) const {
    return is_dense_ ? dense_.sum_without(row + offset_, largest, a, b)
                     : any_.sum_without(row + offset_, largest, a, b);
  }

 private:
  int64_t offset_;
  bool is_dense_;
  RowNormaliser<Element, true> dense_;
  RowNormaliser<Element, false> any_;
};

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
