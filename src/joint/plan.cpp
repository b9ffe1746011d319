#include "joint/plan.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "joint/shortlist.hpp"
#include "kernels/tensor_checks.hpp"
#include "lattice/plan.hpp"
#include "lattice/workspace.hpp"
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

/// The dtype that holds the values of all four inputs.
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

/// Sets what `plan_lattices` needs: the shape of the logits that the joiner would make.
void plan_cells(JointProblem& p, const JointLayouts& layouts) {
  const Layout& encoder = layouts.encoder_out;
  p.device = encoder.device;
  p.real_dtype = p.product_dtype == DType::float64 ? DType::float64 : DType::float32;
  p.names = {"encoder_out", "encoder_out holds ", "axis 1 of predictor_out", "weight"};
  p.batch = limited(encoder.shape[0], "encoder_out", "utterances");
  p.frames = limited(encoder.shape[1], "encoder_out", "frames");
  p.columns = limited(layouts.predictor_out.shape[1] - 1, "predictor_out", "labels") + 1;
  const int64_t per_utterance = int64_t{p.frames} * p.columns;
  require(per_utterance <= max_joint_cells / std::max<int64_t>(p.batch, 1),
          "encoder_out and predictor_out make ", p.batch, " x ", p.frames, " x ", p.columns,
          " cells; the limit is ", max_joint_cells);
  p.rows = p.batch * per_utterance;
}

/// Takes a quarter off the group, or else off the tile, or halves the block. False if all three
/// are as small as they can be.
bool shrink(JointTiling& tiling) {
  constexpr int32_t least_tile = 16;  // A tile is a multiple of this, for every back end's kernels.
  if (tiling.group > tiling.tile) {
    tiling.group = tiling.group / tiling.tile * 3 / 4 * tiling.tile;
    tiling.workers = std::min(tiling.workers, tiling.group / tiling.tile);
    return true;
  }
  if (tiling.tile > least_tile && (tiling.tile >= tiling.block || tiling.block == tiling.unit)) {
    tiling.tile = std::max(tiling.tile * 3 / 4 / least_tile * least_tile, least_tile);
    tiling.group = tiling.tile;
    return true;
  }
  if (tiling.block <= tiling.unit) return false;
  tiling.block = std::max(tiling.block / 2 / tiling.unit * tiling.unit, tiling.unit);
  return true;
}

/// Shrinks the back end's choice until its scratch is within `limit`.
void plan_tiling(JointProblem& p, std::size_t limit, int threads) {
  const bool on_gpu = p.device.is_cuda();
  p.tiling = on_gpu ? cuda::choose_tiling(p) : cpu::choose_tiling(p, threads);
  while (true) {
    p.scratch_size = std::max(on_gpu ? cuda::tile_bytes(p) : cpu::tile_bytes(p), cell_bytes(p));
    if (limit == 0 || static_cast<std::size_t>(p.scratch_size) <= limit) return;
    const bool shrunk = shrink(p.tiling);
    require(shrunk, "scratch_limit is ", limit, ", but these shapes need at least ", p.scratch_size,
            " bytes");
  }
}

}  // namespace

JointProblem plan_joint(const JointLayouts& layouts, int64_t blank, const JointOptions& options,
                        int threads) {
  JointProblem p{};
  plan_operands(p, layouts);
  plan_options(p, options);
  plan_cells(p, layouts);
  plan_lattices(p,
                {layouts.targets, layouts.logit_lengths, layouts.target_lengths, layouts.windows,
                 /*range_starts=*/std::nullopt},
                blank, options.loss);
  add_to_checksum(p, {p.hidden, static_cast<int64_t>(p.product_dtype),
                      static_cast<int64_t>(p.activation), p.drop_below});
  // The costs were measured on CPUs alone. The setting lets tests reach the method with small
  // shapes.
  p.weighs_shortlist =
      !p.device.is_cuda() && std::getenv("TRANSDUCT_SHORTLIST_ANY_SIZE") == nullptr;
  p.may_shortlist = may_shortlist(p);
  plan_tiling(p, options.scratch_limit, threads);
  return p;
}

}  // namespace transduct::detail
