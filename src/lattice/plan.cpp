#include "lattice/plan.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/tensor_checks.hpp"
#include "runtime/backend.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail {
namespace {

/// Checks integers of shape [B], [B, labels] or [B, labels, 2].
Integers check_integer_layout(const Layout& layout, const char* name, std::size_t rank,
                              int64_t batch, Device logits_device) {
  constexpr auto code = ErrorCode::invalid_argument;
  if (layout.dtype != DType::int32 && layout.dtype != DType::int64) {
    fail(ErrorCode::invalid_dtype, name, " has dtype ", name_of(layout.dtype),
         ", but must be int32 or int64");
  }
  if (layout.shape.size() != rank || layout.shape[0] != batch ||
      (rank == 3 && layout.shape[2] != 2)) {
    fail(code, name, " has shape ", describe(layout.shape), ", but must be [", batch,
         rank == 1 ? "]" : (rank == 2 ? ", labels]" : ", labels, 2]"), " for a batch of ", batch);
  }
  if (layout.device != Device::cpu() && layout.device != logits_device) {
    fail(code, name, " is on ", to_string(layout.device), ", but must be on the host or with the ",
         "other inputs, on ", to_string(logits_device));
  }
  const auto strides = checked_strides(layout, name);
  return {nullptr, strides[0], rank > 1 ? strides[1] : 0, layout.dtype == DType::int64,
          !layout.device.is_cuda()};
}

void plan_integers(Problem& p, const IntegerLayouts& layouts) {
  const auto& lengths = layouts.logit_lengths.shape;
  if (lengths.size() != 1) {
    fail(ErrorCode::invalid_argument, "logit_lengths has shape ", describe(lengths),
         ", but must be [B]");
  }
  if (p.packed) p.batch = limited(lengths[0], "logit_lengths", "utterances");
  p.logit_lengths =
      check_integer_layout(layouts.logit_lengths, "logit_lengths", 1, p.batch, p.device);
  p.target_lengths =
      check_integer_layout(layouts.target_lengths, "target_lengths", 1, p.batch, p.device);
  p.targets = check_integer_layout(layouts.targets, "targets", 2, p.batch, p.device);
  p.label_slots = limited(layouts.targets.shape[1], "targets", "labels");
  require(p.batch > 0 || p.rows == 0, "packed logits have ", p.rows,
          " rows, but logit_lengths is empty");
  require(p.packed || p.batch == 0 || p.columns > 0, p.names.columns_axis,
          " is 0; it needs one more than the labels");
  p.max_labels = p.packed ? p.label_slots : std::clamp(p.columns - 1, 0, p.label_slots);
}

void plan_windows(Problem& p, const Layout& windows) {
  p.first_frames = check_integer_layout(windows, "windows", 3, p.batch, p.device);
  p.last_frames = p.first_frames;
  p.window_stride = checked_strides(windows, "windows")[2];
  p.max_labels = static_cast<int32_t>(std::min<int64_t>(p.max_labels, windows.shape[1]));
}

void plan_pruning(Problem& p, const Layout& starts) {
  require(!p.packed, "range_starts needs padded logits");
  require(starts.shape == std::vector<int64_t>{p.batch, p.frames} && starts.device == p.device,
          "range_starts must be [B, T] = ", describe({p.batch, p.frames}),
          ", on the device of logits");
  p.range_starts = check_integer_layout(starts, "range_starts", 2, p.batch, p.device);
  p.pruned = true;
  p.max_labels = p.label_slots;
  const double cells = static_cast<double>(p.batch) * p.frames * (p.label_slots + 1);
  require(cells <= max_rows, "the lattices have ", cells, " cells; the limit is ", max_rows);
  p.cells = static_cast<int64_t>(cells);
}

}  // namespace

void add_to_checksum(Problem& p, std::initializer_list<int64_t> parts) {
  constexpr std::uint64_t golden_ratio = 0x9E3779B97F4A7C15U;  // Odd, so no bits are lost.
  std::uint64_t checksum = p.layout_checksum | 1U;
  for (const int64_t part : parts) checksum = checksum * golden_ratio + 2 * (part + 1);
  p.layout_checksum = checksum;  // Still odd.
}

void plan_lattices(Problem& p, const IntegerLayouts& integers, int64_t blank,
                   const RnntOptions& options) {
  p.cells = p.rows;
  plan_integers(p, integers);
  if (integers.range_starts) plan_pruning(p, *integers.range_starts);
  if (integers.windows) plan_windows(p, *integers.windows);
  p.variant = plan_variant(options, integers.windows.has_value());
  const Vocabulary vocabulary = plan_vocabulary(p.variant, p.symbols, blank, p.names.vocabulary);
  p.tokens = vocabulary.tokens;
  p.blank = vocabulary.blank;
  require(!std::isnan(options.clamp), "clamp is NaN");
  p.clamp = options.clamp > 0 ? options.clamp : infinity;
  p.fused_log_softmax = options.fused_log_softmax;
  p.allow_blank_label = options.allow_blank_label;
  p.zero_infinity = options.zero_infinity;
  p.validate = options.validate;

  const Variant& v = p.variant;
  add_to_checksum(p, {p.batch, p.rows, p.cells, p.frames, p.columns, p.max_labels, p.label_slots,
                      p.symbols, p.blank, p.fused_log_softmax, p.pruned, p.is_float64()});
  add_to_checksum(p, {v.label_takes_frame, v.label_pays_blank, v.hat, v.windowed, v.best_path,
                      static_cast<int64_t>(v.kind), v.duration_count});
  check_device(p.device);
}

}  // namespace transduct::detail
