#include "joint/plan.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "joint/cpu/scratch.hpp"
#include "joint/cuda/scratch.hpp"
#include "kernels/tensor_checks.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail {
namespace {

/// `wanted` has -1 for an axis of any extent, and `form` says it in letters.
Operand plan_operand(const Layout& layout, const char* name, const std::vector<int64_t>& wanted,
                     const char* form, const Layout& encoder) {
  check_float(layout, name);
  const auto fits = [](int64_t given, int64_t extent) { return extent < 0 || given == extent; };
  if (!std::equal(layout.shape.begin(), layout.shape.end(), wanted.begin(), wanted.end(), fits)) {
    fail(ErrorCode::invalid_argument, name, " has shape ", describe(layout.shape), ", but must be ",
         form,
         &layout == &encoder ? "" : "; encoder_out is [B, T, H] = " + describe(encoder.shape));
  }
  if (layout.device != encoder.device) {
    fail(ErrorCode::invalid_argument, name, " is on ", to_string(layout.device),
         ", but encoder_out is on ", to_string(encoder.device));
  }
  auto strides = checked_strides(layout, name);
  strides.insert(strides.begin(), 3 - strides.size(), 0);
  return {nullptr, layout.dtype, strides[0], strides[1], strides[2]};
}

void plan_operands(JointProblem& p, const JointLayouts& layouts) {
  const Layout& encoder = layouts.encoder_out;
  p.encoder = plan_operand(encoder, "encoder_out", {-1, -1, -1}, "[B, T, H]", encoder);
  const int64_t batch = encoder.shape[0], hidden = encoder.shape[2];
  p.predictor = plan_operand(layouts.predictor_out, "predictor_out", {batch, -1, hidden},
                             "[B, U+1, H]", encoder);
  p.weight = plan_operand(layouts.weight, "weight", {-1, hidden}, "[V, H]", encoder);
  p.symbols = limited(layouts.weight.shape[0], "weight", "symbols");
  p.has_bias = layouts.bias.has_value();
  if (layouts.bias) {
    const std::string form = "[V] = " + describe({p.symbols});
    p.bias = plan_operand(*layouts.bias, "bias", {p.symbols}, form.c_str(), encoder);
  }
  require(p.symbols > 0, "weight has no symbols: its first axis is 0");
  require(hidden > 0 && hidden <= max_hidden, "encoder_out has the width ", hidden,
          ", but it must be from 1 to ", max_hidden);
  p.hidden = static_cast<int32_t>(hidden);
}

DType widest(const JointProblem& p) {
  DType dtype = p.encoder.dtype;
  for (const Operand* other : {&p.predictor, &p.weight, p.has_bias ? &p.bias : &p.weight}) {
    if (other->dtype == DType::float64) return DType::float64;
    if (other->dtype != dtype && dtype != DType::float64) dtype = DType::float32;
  }
  return dtype;
}

void plan_options(JointProblem& p, const JointOptions& options) {
  require(options.loss.fused_log_softmax, "the fused joiner makes logits, not log-probabilities");
  require(options.loss.big_blank_durations.empty(),
          "big_blank_durations can't combine with the fused joiner");
  require(options.activation >= Activation::tanh && options.activation <= Activation::identity,
          "activation is ", static_cast<int>(options.activation), ", which is unknown");
  require(std::isfinite(options.negative_slope), "negative_slope is ", options.negative_slope);
  require(options.dropout >= 0 && options.dropout <= 1, "dropout is ", options.dropout,
          ", but must be from 0 to 1");
  require(options.tolerance >= 0 && options.tolerance < 1, "tolerance is ", options.tolerance,
          ", but must be at least 0 and below 1");
  p.product_dtype = options.product_dtype.value_or(widest(p));
  check_float({p.product_dtype}, "product_dtype");
  p.allow_tf32 = options.allow_tf32;
  p.activation = options.activation;
  p.negative_slope = options.negative_slope;
  p.tolerance = options.tolerance;
  p.drop_below =
      static_cast<std::uint32_t>(std::min(std::ceil(options.dropout * 0x1p32), 0x1p32 - 1));
  p.keep_scale = options.dropout < 1 ? 1 / (1 - options.dropout) : 0;
}

void plan_reduced(JointProblem& p, const JointLayouts& layouts, int64_t blank,
                  const RnntOptions& options, const Extensions& extensions) {
  const Layout& encoder = layouts.encoder_out;
  const int64_t batch = limited(encoder.shape[0], "encoder_out", "utterances");
  const int64_t frames = limited(encoder.shape[1], "encoder_out", "frames");
  const int64_t columns =
      limited(layouts.predictor_out.shape[1] - 1, "predictor_out", "labels") + 1;
  require(batch == 0 || columns > 0,
          "axis 1 of predictor_out is 0; it needs one more than the labels");
  require(frames * columns <= max_joint_cells / std::max<int64_t>(batch, 1),
          "encoder_out and predictor_out make ", batch, " x ", frames, " x ", columns,
          " cells; the limit is ", max_joint_cells);
  const auto width = reduced_durations + static_cast<int64_t>(options.durations.size());
  const Layout rows{p.is_float64() ? DType::float64 : DType::float32,
                    {batch, frames, columns, width},
                    {},
                    encoder.device};
  Problem& reduced = p.reduced = plan_problem(
      {rows, layouts.targets, layouts.logit_lengths, layouts.target_lengths, {}, layouts.windows},
      reduced_blank, options, extensions);
  reduced.joint = true;
  reduced.negligible = 0;  // The tolerance alone decides.
  p.clamp = std::exchange(reduced.clamp, infinity);

  Problem whole = reduced;
  plan_vocabulary(whole, p.symbols, blank, "weight");
  p.tokens = whole.tokens;
  p.blank = whole.blank;
}

/// Shrinks the back end's choice until it fits: first the cells, then the symbols.
void plan_tiling(JointProblem& p, std::size_t limit, int threads) {
  const bool on_gpu = p.reduced.device.is_cuda();
  JointTiling& tiling = p.tiling =
      on_gpu ? cuda::choose_tiling(p, limit) : cpu::choose_tiling(p, threads);
  const int32_t unit = on_gpu ? cuda::joint_unit : cpu::joint_unit;
  while (true) {
    const int64_t tiles = on_gpu ? cuda::Scratch(p, nullptr).bytes : cpu::Scratch(p, nullptr).bytes;
    p.scratch_size = std::max(tiles, cell_bytes(p.reduced));
    if (limit == 0 || static_cast<std::size_t>(p.scratch_size) <= limit) return;
    if (tiling.group > tiling.tile) {
      tiling.group = tiling.group / tiling.tile * 3 / 4 * tiling.tile;
      tiling.workers = std::min(tiling.workers, tiling.group / tiling.tile);
    } else if (tiling.tile > 16 && (tiling.tile >= tiling.block || tiling.block == unit)) {
      tiling.group = tiling.tile = std::max(tiling.tile * 3 / 4 / 16 * 16, 16);
    } else {
      require(tiling.block > unit, "scratch_limit is ", limit, ", but these shapes need at least ",
              p.scratch_size, " bytes");
      tiling.block = std::max(tiling.block / 2 / unit * unit, unit);
    }
  }
}

}  // namespace

JointProblem plan_joint(const JointLayouts& layouts, int64_t blank, const JointOptions& options,
                        int threads, const Extensions& extensions) {
  JointProblem p{};
  plan_operands(p, layouts);
  plan_options(p, options);
  plan_reduced(p, layouts, blank, options.loss, extensions);
  p.seal = seal_of(p);
  plan_tiling(p, options.scratch_limit, threads);
  return p;
}

}  // namespace transduct::detail
