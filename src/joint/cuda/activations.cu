// A tile's activations in the products' dtype, and in backward their slopes. A warp has a cell.
#include "joint/activation.hpp"
#include "joint/cuda/operands.cuh"

namespace transduct::detail::cuda {
namespace {

struct ActivationMath : Math {
  __device__ __forceinline__ static float tanh(float x) { return tanhf(x); }
  __device__ __forceinline__ static double tanh(double x) { return ::tanh(x); }
  __device__ __forceinline__ static float normal_cdf(float x) {
    return erfcf(x * -0.70710678F) / 2;
  }
  __device__ __forceinline__ static double normal_cdf(double x) {
    return erfc(x * -0.7071067811865476) / 2;
  }
};

/// Calls `visit(h, quad)` with a cell's activations or else their slopes, after dropout. Those past
/// H are finite, and meet only zeros of the weight or sums that are never read.
template <class Real, bool slopes, class Visit>
__device__ __forceinline__ void for_activations(const JointJob& job, const Scratch& scratch,
                                                const WarpRow& row, const Visit& visit) {
  const JointProblem& p = job.problem;
  const JointCell cell = job.cell_of(row.listed_row);
  const Real* encoded =
      static_cast<const Real*>(scratch.encoded) + (cell.b * p.frames + cell.t) * scratch.hidden;
  const Real* predicted =
      static_cast<const Real*>(scratch.predicted) + (cell.b * p.columns + cell.u) * scratch.hidden;
  Draws draws;
  if (p.drop_below > 0) draws = Draws(job.workspace.header->seed, cell);
  for (int32_t h = row.lane * quad; h < scratch.hidden; h += warp_span) {
    Quad<Real> x = Quad<Real>::load(encoded + h) + Quad<Real>::load(predicted + h);
    const auto apply = [&](Activation kind) {
#pragma unroll
      for (int i = 0; i < quad; ++i) {
        const auto made =
            activate<ActivationMath>(kind, x.at[i], static_cast<Real>(p.negative_slope));
        x.at[i] = slopes ? made.slope : made.value;
      }
    };
    if (p.activation == Activation::tanh) {  // The usual two are compiled without the choice.
      apply(Activation::tanh);
    } else if (p.activation == Activation::relu) {
      apply(Activation::relu);
    } else {
      apply(p.activation);
    }
    if (p.drop_below > 0) {
#pragma unroll
      for (int i = 0; i < quad; ++i) {
        const bool dropped = draws.at(static_cast<std::uint32_t>(h + i)) < p.drop_below;
        x.at[i] *= dropped ? 0 : static_cast<Real>(p.keep_scale);
      }
    }
    visit(h, x);
  }
}

template <class Element>
__global__ void __launch_bounds__(joint_threads, 2)
    activate_tile(const __grid_constant__ JointJob job, const __grid_constant__ Tile tile) {
  using Real = RealOf<Element>;
  const WarpRow row(job, tile);
  Element* out = static_cast<Element*>(tile.scratch.activations) + row.index * tile.scratch.hidden;
  if (row.listed_row < 0) {
    for (int32_t h = row.lane * quad; h < tile.scratch.hidden; h += warp_span)
      Quad<Real>{}.store(out + h);
    return;
  }
  for_activations<Real, false>(job, tile.scratch, row,
                               [&](int32_t h, Quad<Real> values) { values.store(out + h); });
}

template <class Real>
__global__ void __launch_bounds__(joint_threads, 2)
    apply_slopes(const __grid_constant__ JointJob job, const __grid_constant__ Tile tile) {
  const WarpRow row(job, tile);
  if (row.listed_row < 0) return;
  Real* gradients =
      static_cast<Real*>(tile.scratch.input_gradients) + row.index * tile.scratch.hidden;
  for_activations<Real, true>(job, tile.scratch, row, [&](int32_t h, Quad<Real> slopes) {
    Quad<Real> values = Quad<Real>::load(gradients + h);
#pragma unroll
    for (int i = 0; i < quad; ++i) values.at[i] *= slopes.at[i];
    values.store(gradients + h);
  });
}

}  // namespace

void launch_activate(const JointJob& job, const Tile& tile, cudaStream_t stream) {
  visit_element(job.problem.product_dtype, [&](auto element) {
    launch("the activation kernel", activate_tile<decltype(element)>, tile.rows / joint_warps,
           joint_threads, stream, job, tile);
  });
}

void launch_slopes(const JointJob& job, const Tile& tile, cudaStream_t stream) {
  const auto kernel = job.problem.is_float64() ? apply_slopes<double> : apply_slopes<float>;
  launch("the slopes kernel", kernel, tile.rows / joint_warps, joint_threads, stream, job, tile);
}

}  // namespace transduct::detail::cuda
