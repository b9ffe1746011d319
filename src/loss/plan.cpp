#include "loss/plan.hpp"

#include "kernels/tensor_checks.hpp"
#include "lattice/plan.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail {
namespace {

constexpr auto invalid = ErrorCode::invalid_argument;

RowsLayout rows_layout(const Layout& layout, const std::vector<int64_t>& s) {
  return {layout.dtype, s.size() == 2 ? Strides{0, 0, s[0], s[1]} : Strides{s[0], s[1], s[2], s[3]},
          span_of(layout, s)};
}

/// Also sets what `plan_lattices` needs from the logits.
RowsLayout plan_logits(Problem& p, const Layout& logits) {
  const auto& shape = logits.shape;
  check_float(logits, "logits");
  if (shape.size() != 2 && shape.size() != 4) {
    fail(invalid, "logits has shape ", describe(shape),
         ", but must be padded [B, T, U+1, V] or packed [cells, V]");
  }
  const auto strides = checked_strides(logits, "logits");
  p.device = logits.device;
  p.packed = shape.size() == 2;
  p.real_dtype = logits.dtype == DType::float64 ? DType::float64 : DType::float32;
  p.names = {"logits", "logits hold ", "axis 2 of logits", "logits"};
  p.batch = p.packed ? 0 : limited(shape[0], "logits", "utterances");
  p.symbols = limited(shape.back(), "logits", "symbols");
  require(p.symbols > 0, "logits has no symbols: its last axis is 0");
  p.frames = p.packed ? max_extent : limited(shape[1], "logits", "frames");
  p.columns = p.packed ? 0 : limited(shape[2] - 1, "logits", "labels") + 1;
  p.rows = p.packed ? shape[0] : shape[0] * (int64_t{p.frames} * p.columns);
  require(p.rows <= max_rows, "logits has ", p.rows, " rows; the limit is ", max_rows);
  return rows_layout(logits, strides);
}

RowsLayout plan_gradient(const Layout& logits, const Layout& gradient) {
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
  return rows_layout(gradient, strides);
}

}  // namespace

LossProblem plan_loss(const RnntLayouts& layouts, int64_t blank, const RnntOptions& options) {
  const Layout& logits = layouts.logits;
  LossProblem p{};
  p.logits = plan_logits(p.lattices, logits);
  p.gradient = plan_gradient(
      logits, layouts.gradient.value_or(Layout{logits.dtype, logits.shape, {}, logits.device}));
  plan_lattices(p.lattices,
                {layouts.targets, layouts.logit_lengths, layouts.target_lengths, layouts.windows,
                 layouts.range_starts},
                blank, options);
  add_to_checksum(p.lattices, {static_cast<int64_t>(logits.dtype)});
  return p;
}

}  // namespace transduct::detail
