#include "loss/plan.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/tensor_checks.hpp"
#include "runtime/backend.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail {
namespace {

constexpr auto invalid = ErrorCode::invalid_argument;

Strides to_strides(const std::vector<int64_t>& s) {
  return s.size() == 2 ? Strides{0, 0, s[0], s[1]} : Strides{s[0], s[1], s[2], s[3]};
}

void plan_logits(Problem& p, const Layout& logits) {
  const auto& shape = logits.shape;
  check_float(logits, "logits");
  if (shape.size() != 2 && shape.size() != 4) {
    fail(invalid, "logits has shape ", describe(shape),
         ", but must be padded [B, T, U+1, V] or packed [cells, V]");
  }
  const auto strides = checked_strides(logits, "logits");
  p.device = logits.device;
  p.packed = shape.size() == 2;
  p.logits_dtype = logits.dtype;
  p.logits_strides = to_strides(strides);
  p.logits_span = span_of(logits, strides);
  p.symbols = limited(shape.back(), "logits", "symbols");
  require(p.symbols > 0, "logits has no symbols: its last axis is 0");
  p.frames = p.packed ? max_extent : limited(shape[1], "logits", "frames");
  p.columns = p.packed ? 0 : limited(shape[2] - 1, "logits", "labels") + 1;
  p.rows = p.packed ? shape[0] : shape[0] * (int64_t{p.frames} * p.columns);
  require(p.rows <= max_rows, "logits has ", p.rows, " rows; the limit is ", max_rows);
  p.cells = p.rows;
}

void plan_integers(Problem& p, const RnntLayouts& layouts) {
  const auto& lengths = layouts.logit_lengths.shape;
  if (lengths.size() != 1) {
    fail(invalid, "logit_lengths has shape ", describe(lengths), ", but must be [B]");
  }
  p.batch = p.packed ? limited(lengths[0], "logit_lengths", "utterances")
                     : limited(layouts.logits.shape[0], "logits", "utterances");
  p.logit_lengths =
      check_integer_layout(layouts.logit_lengths, "logit_lengths", 1, p.batch, p.device);
  p.target_lengths =
      check_integer_layout(layouts.target_lengths, "target_lengths", 1, p.batch, p.device);
  p.targets = check_integer_layout(layouts.targets, "targets", 2, p.batch, p.device);
  p.label_slots = limited(layouts.targets.shape[1], "targets", "labels");
  require(p.batch > 0 || p.rows == 0, "packed logits have ", p.rows,
          " rows, but logit_lengths is empty");
  require(p.packed || p.batch == 0 || p.columns > 0,
          "axis 2 of logits is 0; it needs one more than the labels");
  p.max_labels = p.packed ? p.label_slots : std::clamp(p.columns - 1, 0, p.label_slots);
}

void plan_windows(Problem& p, const Layout& windows) {
  p.first_frames = p.last_frames = check_integer_layout(windows, "windows", 3, p.batch, p.device);
  p.window_stride = checked_strides(windows, "windows")[2];
  p.max_labels = static_cast<int32_t>(std::min<int64_t>(p.max_labels, windows.shape[1]));
}

void plan_pruning(Problem& p, const Layout& starts) {
  p.starts = check_integer_layout(starts, "ranges", 2, p.batch, p.device);
  require(!p.packed && starts.shape[1] == p.frames && starts.device == p.device,
          "ranges must have the utterances, frames and device of logits");
  p.pruned = true;
  p.max_labels = p.label_slots;
  const double cells = static_cast<double>(p.batch) * p.frames * (p.label_slots + 1);
  require(cells <= max_rows, "the lattices have ", cells, " cells; the limit is ", max_rows);
  p.cells = static_cast<int64_t>(cells);
}

void plan_gradient(Problem& p, const Layout& logits, const Layout& gradient) {
  constexpr const char* name = "the gradient (out)";
  if (gradient.dtype != logits.dtype && gradient.dtype != DType::float32) {
    fail(ErrorCode::invalid_dtype, name, " has dtype ", name_of(gradient.dtype),
         ", but must be float32 or the logits' dtype, which is ", name_of(logits.dtype));
  }
  if (gradient.shape != logits.shape) {
    fail(invalid, name, " has shape ", describe(gradient.shape), ", but logits has shape ",
         describe(logits.shape));
  }
  if (gradient.device != logits.device) {
    fail(invalid, name, " is on ", to_string(gradient.device), ", but logits is on ",
         to_string(logits.device));
  }
  const auto strides = checked_strides(gradient, name);
  require(!overlaps_itself(gradient.shape, strides), name,
          " has elements that share memory, as in a broadcast tensor");
  p.gradient_dtype = gradient.dtype;
  p.gradient_strides = to_strides(strides);
  p.gradient_span = span_of(gradient, strides);
}

}  // namespace

void plan_vocabulary(Problem& p, int32_t symbols, int64_t blank, const char* source) {
  const int32_t count = p.variant.duration_count;
  const bool multi_blank = p.variant.kind == Durations::big_blanks;
  p.symbols = symbols;
  p.tokens = multi_blank ? symbols : symbols - count;
  require(p.tokens > 0, source, " has ", symbols, " symbols, but needs more than the ", count,
          " that durations take");
  require(blank >= -p.tokens && blank < p.tokens, "blank is ", blank,
          ", outside the vocabulary of ", p.tokens, " symbols");
  p.blank = static_cast<int32_t>(blank < 0 ? blank + p.tokens : blank);
  require(!multi_blank || p.blank >= count, "blank is ", p.blank,
          ", but big_blank_durations needs ", count, " columns below it");
}

Problem plan_problem(const RnntLayouts& layouts, int64_t blank, const RnntOptions& options,
                     const Extensions& extensions) {
  const Layout& logits = layouts.logits;
  Problem p{};
  plan_logits(p, logits);
  plan_integers(p, layouts);
  if (layouts.windows) plan_windows(p, *layouts.windows);
  if (extensions.starts) plan_pruning(p, *extensions.starts);
  plan_gradient(p, logits,
                layouts.gradient.value_or(Layout{logits.dtype, logits.shape, {}, logits.device}));
  p.variant = plan_variant(options, layouts.windows.has_value(), extensions);
  plan_vocabulary(p, p.symbols, blank, "logits");
  require(!std::isnan(options.clamp), "clamp is NaN");
  p.negligible = p.logits_dtype == DType::float64 ? 0 : 1e-12;
  p.clamp = options.clamp > 0 ? options.clamp : infinity;
  p.fused_log_softmax = options.fused_log_softmax;
  p.allow_blank_label = options.allow_blank_label;
  p.zero_infinity = options.zero_infinity;
  p.validate = options.validate;
  check_device(p.device);
  return p;
}

}  // namespace transduct::detail
