// The buffers in which the CUDA back end makes the fused joiner's tiles.
#pragma once

#include <algorithm>

#include "joint/workspace.hpp"

namespace transduct::detail::cuda {

/// Every extent of a product is a multiple of this, which tensor cores need. The padding is zero.
inline constexpr int32_t joint_unit = 16;

/// Row-major arrays, of the products' dtype or of reals. From null memory it only measures them.
struct Scratch {
  int64_t hidden;  // H, padded.

  void* encoded;    // [B T][hidden] reals: `encoder_out`.
  void* predicted;  // [B (U+1)][hidden] reals
  void* encoder_sums;
  void* predictor_sums;

  void* weight;  // [block][hidden]
  void* bias;    // [block] reals
  void* weight_sums;
  void* bias_sums;

  void* activations;      // [tile][hidden]
  void* logits;           // [tile][block] reals
  void* gradients;        // [tile][block]: the logits'.
  void* input_gradients;  // [tile][hidden] reals
  void* ones;             // [tile]

  float* gain;  // The power of two by which `gradients` and the sums made from them are too large.
  void* library;
  int64_t bytes;

  Scratch(const JointProblem& p, void* memory) : hidden(round_up(p.hidden, joint_unit)) {
    const int64_t block = p.tiling.block, tile = p.tiling.tile, real = p.real_size();
    const auto element = static_cast<int64_t>(size_of(p.product_dtype));
    Carver carver(memory);
    constexpr int64_t alignment = 256;  // What cuBLAS asks of its workspace.
    const auto take = [&](int64_t size) { return carver.take_aligned(size, alignment); };
    for (void** rows : {&encoded, &encoder_sums}) *rows = take(p.batch * p.frames * hidden * real);
    for (void** rows : {&predicted, &predictor_sums})
      *rows = take(p.batch * p.columns * hidden * real);
    weight = take(block * hidden * element);
    bias = take(block * real);
    weight_sums = take(block * hidden * real);
    bias_sums = take(block * real);
    activations = take(tile * hidden * element);
    logits = take(tile * block * real);
    gradients = take(tile * block * element);
    input_gradients = take(tile * hidden * real);
    ones = take(tile * element);
    gain = static_cast<float*>(take(sizeof(float)));
    library = take(p.tiling.library_bytes);
    bytes = carver.used();
  }
};

}  // namespace transduct::detail::cuda
