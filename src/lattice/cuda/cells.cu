// The kernels that do one small thing for each cell.
#include "lattice/cuda/stages.hpp"
#include "lattice/flows.hpp"
#include "runtime/cuda/launch.cuh"

namespace transduct::detail::cuda {
namespace {

constexpr int cell_threads = 256;

__global__ void __launch_bounds__(cell_threads) remove_arcs(double* arcs, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * cell_threads + threadIdx.x;
  if (i < count) arcs[i] = -infinity;
}

template <class Real>
__global__ void __launch_bounds__(cell_threads)
    export_posteriors(const __grid_constant__ Job job, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * cell_threads + threadIdx.x;
  if (i >= count) return;
  const int64_t frame = i / job.posteriors.columns;
  write_posteriors<Real>(job, frame / job.posteriors.frames,
                         static_cast<int32_t>(frame % job.posteriors.frames),
                         static_cast<int32_t>(i % job.posteriors.columns));
}

}  // namespace

void launch_remove_arcs(const Job& job, cudaStream_t stream) {
  const int64_t count = 2 * job.workspace.plane;
  launch("removing arcs", remove_arcs, blocks_for(count, cell_threads), cell_threads, stream,
         job.workspace.arcs(0), count);
}

void launch_export(const Job& job, cudaStream_t stream) {
  const int64_t count = job.problem.batch * job.posteriors.frames * job.posteriors.columns;
  const auto kernel = job.problem.logits_dtype == DType::float64 ? export_posteriors<double>
                                                                 : export_posteriors<float>;
  launch("the posteriors kernel", kernel, blocks_for(count, cell_threads), cell_threads, stream,
         job, count);
}

}  // namespace transduct::detail::cuda
