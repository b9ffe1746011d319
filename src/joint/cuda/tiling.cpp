// How the CUDA back end cuts the fused joiner's work.
#include "joint/cuda/scratch.hpp"

namespace transduct::detail::cuda {

JointTiling choose_tiling(const JointProblem& p, std::size_t scratch_limit) {
  constexpr int64_t bytes_in_tile = int64_t{128} << 20;  // Enough to hide the cost of launches.
  constexpr int64_t tile_step = 256, largest_tile = 1 << 17;
  constexpr int32_t largest_block = 4096, largest_factor = 1 << 30;  // cuBLAS counts in 32 bits.
  // What cuBLAS asks for on sm_90, and the least that it takes. It gets an eighth of a limit.
  constexpr std::size_t library_wants = std::size_t{32} << 20, library_needs = 16384;

  const int32_t block =
      even_block(p.symbols, std::min(largest_block, largest_factor / p.hidden), joint_unit);
  const int64_t per_cell = (round_up(p.hidden, joint_unit) + block) *
                           (p.real_size() + static_cast<int64_t>(size_of(p.product_dtype)));
  const auto tile = static_cast<int32_t>(std::min(
      std::clamp(bytes_in_tile / per_cell / tile_step * tile_step, tile_step, largest_tile),
      round_up(std::max<int64_t>(p.rows, 1), joint_unit)));
  const std::size_t library = scratch_limit == 0
                                  ? library_wants
                                  : std::clamp(scratch_limit / 8, library_needs, library_wants);
  return {.block = block,
          .tile = tile,
          .group = tile,
          .workers = 1,
          .unit = joint_unit,
          .library_bytes = static_cast<int64_t>(library)};
}

int64_t tile_bytes(const JointProblem& p) { return Scratch(p, nullptr).bytes; }

}  // namespace transduct::detail::cuda
