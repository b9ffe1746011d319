// What planning leaves for the kernels of every back end: plain, checked data.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "lattice/variant.hpp"
#include "transduct/device.hpp"
#include "transduct/dtype.hpp"

namespace transduct::detail {

/// The most utterances, frames, labels or symbols.
inline constexpr int64_t max_extent = int64_t{1} << 24;
/// The most rows of logits.
inline constexpr int64_t max_rows = int64_t{1} << 36;

inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

/// The type that rows of `Element` are computed in, and that their loss has.
template <class Element>
using RealOf = std::conditional_t<std::is_same_v<Element, double>, double, float>;

/// Calls `visit(Element{})` with the element type of a float dtype.
template <class Visit>
void visit_element(DType dtype, const Visit& visit) {
  if (dtype == DType::float32) return visit(float{});
  if (dtype == DType::float16) return visit(Float16{});
  if (dtype == DType::bfloat16) return visit(BFloat16{});
  visit(double{});
}

/// Calls `visit(In{}, Out{})` with the element types of the logits and of their gradient.
template <class Visit>
void visit_elements(DType logits, DType gradient, const Visit& visit) {
  visit_element(logits, [&](auto in) { gradient == logits ? visit(in, in) : visit(in, float{}); });
}

/// In elements. A packed tensor uses `label` between all its rows, and has 0 for the first two.
struct Strides {
  int64_t utterance, frame, label, symbol;
  friend bool operator==(const Strides&, const Strides&) = default;
};

/// The byte offsets of a tensor's lowest element and of the end of its highest. Equal if empty.
struct Span {
  int64_t begin, end;
};

/// A vector or matrix of int32 or int64.
struct Integers {
  const void* data;
  int64_t row_stride, column_stride;
  bool wide;
  bool on_host;

  TRANSDUCT_ANYWHERE int64_t at(int64_t row, int64_t column = 0) const {
    const int64_t offset = row * row_stride + column * column_stride;
    return wide ? static_cast<const int64_t*>(data)[offset]
                : static_cast<const int32_t*>(data)[offset];
  }
};

struct Problem {
  Device device;
  bool packed;
  bool pruned;  // A frame's rows are its columns from `starts` on.
  bool joint;   // The fused joiner makes the logits, so errors name its arguments.
  int64_t batch;
  int64_t rows;         // Of V logits each, padding included.
  int64_t cells;        // The most that the lattices can have: `rows`, unless pruned.
  int32_t frames;       // T of padded logits; packed, the most that one utterance may have.
  int32_t columns;      // The rows to a frame of padded logits: U+1, unless pruned.
  int32_t label_slots;  // The width of `targets`.
  int32_t max_labels;   // The most labels that fit `targets`, `windows` and the logits.
  int32_t symbols;      // The length of a row.
  int32_t tokens;       // Those that are not TDT's durations.
  int32_t blank;

  DType logits_dtype, gradient_dtype;
  Strides logits_strides, gradient_strides;
  Span logits_span, gradient_span;
  // Their `data` is set for each run.
  Integers targets, logit_lengths, target_lengths, first_frames, last_frames, starts;
  int64_t window_stride;  // From a first frame to its last.

  double clamp;       // +inf when off.
  double negligible;  // A row whose occupancy is at most this gets a zero gradient, unread.
  bool fused_log_softmax, allow_blank_label, zero_infinity, validate;
  Variant variant;

  TRANSDUCT_ANYWHERE int64_t real_size() const { return logits_dtype == DType::float64 ? 8 : 4; }

  /// Whether some cells of a lattice count as padding.
  TRANSDUCT_ANYWHERE bool is_banded() const { return pruned || variant.windowed; }

  TRANSDUCT_ANYWHERE int32_t duration_column(int32_t j) const {
    return variant.kind == Durations::big_blanks ? blank - 1 - j : tokens + j;
  }
};

}  // namespace transduct::detail
