// The buffers in which the CPU makes the fused joiner's tiles.
#pragma once

#include <algorithm>

#include "joint/workspace.hpp"
#include "runtime/cache_line.hpp"

namespace transduct::detail::cpu {

/// A multiple of every instruction set's strip width, so that the layout depends on none.
inline constexpr int32_t joint_unit = 48;

/// Arrays of reals, each on cache lines of its own. From null memory it only measures them.
struct Scratch {
  /// Between rows of H and of a block's symbols. They are odd numbers of lines, which spreads a
  /// tile's rows over the cache's sets.
  int64_t hidden_stride, block_stride;

  // For a block of symbols.
  void* for_logits;  // The weight, in strips of symbols.
  void* for_inputs;  // The weight, in strips of H.
  void* bias;        // -inf past the block's end.
  void* zeros;
  void* weight_sums;
  void* bias_sums;

  // For each worker.
  void* activations;  // A tile, and two rows for converted inputs.
  void* logits;       // A tile. In backward their gradient takes their place.

  // For a group, in backward.
  void* packed_activations;
  void* packed_gradients;
  void* input_gradients;
  void* bias_parts;  // A row for each tile.

  // For the gradients of the two inputs. Empty where a gradient is of the real type, since it is
  // then summed in the caller's memory.
  void* encoder_sums;
  void* predictor_sums;
  int64_t bytes;

  Scratch(const JointProblem& p, void* memory) {
    const JointTiling& tiling = p.tiling;
    const int64_t hidden = round_up(p.hidden, joint_unit), block = tiling.block;
    constexpr int64_t line_floats = cache_line / sizeof(float);
    hidden_stride = hidden | line_floats;
    block_stride = block | line_floats;
    Carver carver(memory);
    const auto take = [&](int64_t reals) {
      return carver.take_aligned(reals * p.real_size(), cache_line);
    };
    for_logits = take(block * hidden);
    for_inputs = take(block * hidden);
    bias = take(block);
    zeros = take(std::max(block, hidden));
    weight_sums = take(block * hidden_stride);
    bias_sums = take(block);
    activations = take(int64_t{tiling.workers} * (tiling.tile + 2) * hidden_stride);
    logits = take(int64_t{tiling.workers} * tiling.tile * block_stride);
    packed_activations = take(tiling.group * hidden);
    packed_gradients = take(tiling.group * block);
    input_gradients = take(tiling.group * hidden_stride);
    bias_parts = take(tiling.group / tiling.tile * block);
    const auto take_sums = [&](const Operand& input, int64_t rows) {
      return take(input.dtype == p.real_dtype ? 0 : p.batch * rows * p.hidden);
    };
    encoder_sums = take_sums(p.encoder, p.frames);
    predictor_sums = take_sums(p.predictor, p.columns);
    bytes = carver.used();
  }
};

}  // namespace transduct::detail::cpu
