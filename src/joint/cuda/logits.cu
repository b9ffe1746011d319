// What becomes of a tile's logits: reduced rows in forward, and their gradient in backward. A warp
// has a row. The product left out the bias, which is added here, and is -inf in the padding.
#include "joint/cuda/operands.cuh"
#include "kernels/cuda/normaliser.cuh"

namespace transduct::detail::cuda {
namespace {

/// Moves a tile's own symbols to its cells' reduced rows, and adds the rest of the block to their
/// sums over the others.
template <class Real>
__global__ void __launch_bounds__(joint_threads, 2)
    reduce_tile(const __grid_constant__ JointJob job, const __grid_constant__ Tile tile) {
  constexpr int batch = 16 / sizeof(Real);  // Quads that a lane loads before it uses any.
  const WarpRow row(job, tile);
  if (row.listed_row < 0) return;
  const SymbolBlock block = tile.block;
  const JointCell cell = job.cell_of(row.listed_row);
  Real* reduced = job.reduced_row<Real>(row.listed_row);
  Real* logits = static_cast<Real*>(tile.scratch.logits) + row.index * job.problem.tiling.block;
  const auto* bias = static_cast<const Real*>(tile.scratch.bias);
  constexpr auto none = static_cast<Real>(-infinity);
  job.for_own_symbols(block, cell, row.lane, warp_size, [&](int32_t v, int32_t column) {
    reduced[column] = logits[v] + bias[v];
    logits[v] = none;
  });
  __syncwarp();  // What is left are the others.

  Normaliser<Real> sum;
  for (int32_t first = row.lane * quad; first < block.count; first += batch * warp_span) {
    Real values[batch * quad];
#pragma unroll
    for (int k = 0; k < batch; ++k) {
      // With no branch of their own, the loads all leave before the first is waited for.
      const bool inside = first + k * warp_span < block.count;
      const int32_t v = inside ? first + k * warp_span : first;
      const Quad<Real> loaded = Quad<Real>::load(logits + v) + Quad<Real>::load(bias + v);
#pragma unroll
      for (int i = 0; i < quad; ++i) values[k * quad + i] = inside ? loaded.at[i] : none;
    }
    sum.add(Normaliser<Real>::of(values));
  }
  sum.add_lanes(warp_size);
  if (row.lane > 0) return;

  Real& largest = static_cast<Real*>(job.workspace.others_largest)[row.listed_row];
  Real& rest = static_cast<Real*>(job.workspace.others_rest)[row.listed_row];
  if (job.label_of(cell) == job.problem.blank) reduced[reduced_label] = none;
  if (block.first > 0) sum.add({largest, rest});
  largest = sum.largest;
  rest = sum.rest;
}

template <class Element>
__global__ void __launch_bounds__(joint_threads, 2)
    differentiate_tile(const __grid_constant__ JointJob job, const __grid_constant__ Tile tile) {
  using Real = RealOf<Element>;
  const WarpRow row(job, tile);
  const int64_t start = row.index * job.problem.tiling.block;
  const auto width = static_cast<int32_t>(round_up(tile.block.count, joint_unit));
  Element* out = static_cast<Element*>(tile.scratch.gradients) + start;
  if (row.listed_row < 0) {
    for (int32_t v = row.lane * quad; v < width; v += warp_span) Quad<Real>{}.store(out + v);
    return;
  }
  const Real* logits = static_cast<const Real*>(tile.scratch.logits) + start;
  const auto* bias = static_cast<const Real*>(tile.scratch.bias);
  const JointCell cell = job.cell_of(row.listed_row);
  const Real largest = static_cast<const Real*>(job.workspace.others_largest)[row.listed_row];
  const Real weight = job.others_weight<Real>(row.listed_row);
  const Real scale = job.upstream_of<Real>(cell.b) * *tile.scratch.gain;
  const auto clamp = static_cast<Real>(job.problem.clamp);
  for (int32_t v = row.lane * quad; v < width; v += warp_span) {
    Quad<Real> x = Quad<Real>::load(logits + v) + Quad<Real>::load(bias + v);
#pragma unroll
    for (int i = 0; i < quad; ++i) {
      // The product may round differently than in forward, so a logit may exceed the largest.
      x.at[i] = smaller(exp_of(smaller(x.at[i] - largest, Real{1})) * weight, clamp) * scale;
    }
    x.store(out + v);
  }
  __syncwarp();  // The row has been written as if all were others.
  job.for_own_symbols(tile.block, cell, row.lane, warp_size, [&](int32_t v, int32_t column) {
    out[v] = from_real<Element>(job.own_gradient<Real>(row.listed_row, column) * scale);
  });
}

}  // namespace

void launch_reduce(const JointJob& job, const Tile& tile, cudaStream_t stream) {
  const auto kernel = job.problem.is_float64() ? reduce_tile<double> : reduce_tile<float>;
  launch("the reducing kernel", kernel, tile.rows / joint_warps, joint_threads, stream, job, tile);
}

void launch_differentiate(const JointJob& job, const Tile& tile, cudaStream_t stream) {
  visit_element(job.problem.product_dtype, [&](auto element) {
    launch("the logits' gradient kernel", differentiate_tile<decltype(element)>,
           tile.rows / joint_warps, joint_threads, stream, job, tile);
  });
}

}  // namespace transduct::detail::cuda
