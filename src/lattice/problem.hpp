// A batch of transducer lattices, as planning leaves it for the kernels: plain, checked data.
//
// B utterances have up to T frames and U labels. A *cell* is one (t, u) of an utterance's T x (U+1)
// lattice. A *row* is the V logits of one cell, or of a place in the padding.
#pragma once

#include "kernels/tensors.hpp"
#include "lattice/variant.hpp"
#include "transduct/device.hpp"

namespace transduct::detail {

/// The most rows in a batch.
inline constexpr int64_t max_rows = int64_t{1} << 36;

/// How error messages refer to the caller's float arguments.
struct ArgumentNames {
  const char* first;         // The one that decides the device: "logits".
  const char* frames_fit;    // Is followed by T: "logits hold ".
  const char* columns_axis;  // The axis that is U+1: "axis 2 of logits".
  const char* vocabulary;    // The one that has the V symbols.
};

struct Problem {
  Device device;
  DType real_dtype;  // Of the costs: float32 or float64.
  bool packed;       // The rows are the utterances' cells, one after another, with no padding.
  bool pruned;       // A frame has rows for only some columns: those from `range_starts` on.
  int64_t batch;
  int64_t rows;         // Padding included.
  int64_t cells;        // The most that the lattices can have: `rows`, unless pruned.
  int32_t frames;       // T of padded logits; packed, the most that one utterance may have.
  int32_t columns;      // The rows to a frame of padded logits: U+1, unless pruned.
  int32_t label_slots;  // The width of `targets`.
  int32_t max_labels;   // The most labels that fit `targets`, `windows` and the logits.
  int32_t symbols;      // V, the length of a row.
  int32_t tokens;       // The symbols that are not TDT's durations.
  int32_t blank;

  // Their `data` is set for each run. `first_frames` and `last_frames` are the windows' two ends.
  Integers targets, logit_lengths, target_lengths, first_frames, last_frames, range_starts;
  int64_t window_stride;  // From a window's first frame to its last.

  double clamp;  // +inf when off.
  bool fused_log_softmax, allow_blank_label, zero_infinity, validate;
  Variant variant;

  /// A hash of all that decides where things lie in the workspace. Forward stores it there when it
  /// is done, so backward can tell a workspace that another plan, or a failed call, has left.
  std::uint64_t layout_checksum;
  ArgumentNames names;

  TRANSDUCT_ANYWHERE bool is_float64() const { return real_dtype == DType::float64; }
  TRANSDUCT_ANYWHERE int64_t real_size() const {
    return is_float64() ? sizeof(double) : sizeof(float);
  }

  /// Whether some cells inside a lattice count as padding, and so have no arcs.
  TRANSDUCT_ANYWHERE bool is_banded() const { return pruned || variant.windowed; }

  /// The symbol of TDT's duration j, or of big blank j.
  TRANSDUCT_ANYWHERE int32_t duration_column(int32_t j) const {
    return variant.kind == Durations::big_blanks ? blank - 1 - j : tokens + j;
  }
};

}  // namespace transduct::detail
