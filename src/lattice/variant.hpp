// Which member of the transducer family a problem is: its arcs, and how they are scored.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TRANSDUCT_ANYWHERE __host__ __device__ __forceinline__
#elif defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define TRANSDUCT_ANYWHERE __attribute__((always_inline)) inline
#else
#define TRANSDUCT_ANYWHERE inline
#endif

namespace transduct::detail {

using std::int32_t;
using std::int64_t;

inline constexpr int max_durations = 32;

/// An arc leads from (t, u) to (t + frames, u + labels).
struct Arc {
  int32_t frames, labels;

  /// False for TDT's blank of no duration, which only holds a place.
  TRANSDUCT_ANYWHERE bool exists() const { return frames + labels > 0; }
};

/// What a problem's durations are of. Each has a column of the logits.
enum class Durations : int32_t {
  none,
  tokens,      // TDT. Arc 2j is a blank and arc 2j + 1 a label, each of duration j.
  big_blanks,  // Arc 2 + j is big blank j.
  ignored,     // TDT's logits under the plain loss.
};

/// Arc 0 is a blank and arc 1 a label.
struct Variant {
  double label_weight;  // 1 + FastEmit's lambda.
  double delay_penalty;
  double sigma;
  bool label_takes_frame;  // Modified or constrained.
  bool label_pays_blank;   // Constrained.
  bool hat;
  bool windowed;
  bool best_path;  // The best path stands in for the sum of all, so posteriors are 0 or 1.
  Durations kind;
  int32_t duration_count;
  int32_t durations[max_durations];

  /// Whether the arcs have durations, whose probabilities the workspace then keeps.
  TRANSDUCT_ANYWHERE bool is_timed() const {
    return kind == Durations::tokens || kind == Durations::big_blanks;
  }
  /// Whether the lattice is summed by the method for any arcs, not by that for the usual two.
  TRANSDUCT_ANYWHERE bool has_jumps() const { return is_timed() || label_takes_frame || best_path; }

  TRANSDUCT_ANYWHERE int32_t arc_count() const {
    if (kind == Durations::tokens) return 2 * duration_count;
    return kind == Durations::big_blanks ? 2 + duration_count : 2;
  }

  TRANSDUCT_ANYWHERE Arc arc(int32_t k) const {
    if (kind == Durations::tokens) return {durations[k / 2], k % 2};
    if (k == 1) return {label_takes_frame ? 1 : 0, 1};
    return {k == 0 ? 1 : durations[k - 2], 0};
  }

  /// Whether a path may end with this arc, which must then land on (T, U).
  TRANSDUCT_ANYWHERE bool may_end(Arc last) const { return last.labels == 0 || label_takes_frame; }
};

}  // namespace transduct::detail
