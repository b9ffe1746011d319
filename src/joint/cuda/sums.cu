// The sums that become the four gradients. Each element has one thread at a time, which adds its
// cells in the list's order, so there are no atomics and every run gives the same bits.
#include "joint/cuda/operands.cuh"

namespace transduct::detail::cuda {
namespace {

/// The sums for `encoder_out` or for `predictor_out`.
struct InputSums {
  bool of_encoder;
  int32_t rows;   // To an utterance.
  int64_t count;  // Of rows in all; 0 if the gradient is not wanted.
  int64_t width;
  void* sums;

  InputSums(const JointJob& job, const Scratch& scratch, bool encoder)
      : of_encoder(encoder),
        rows(encoder ? job.problem.frames : job.problem.columns),
        count((encoder ? job.gradients.encoder : job.gradients.predictor) ? job.problem.batch * rows
                                                                          : 0),
        width(scratch.hidden),
        sums(encoder ? scratch.encoder_sums : scratch.predictor_sums) {}
};

/// float16 would lose most of the logits' gradient to underflow. So that is multiplied by a power
/// of two, the gain, which brings its largest possible element to just below float16's largest.
__global__ void __launch_bounds__(warp_size)
    choose_gain(const __grid_constant__ JointJob job, float* gain) {
  const JointProblem& p = job.problem;
  if (threadIdx.x > 0) return;
  float most = 0;
  for (int64_t b = 0; p.product_dtype == DType::float16 && b < p.batch; ++b) {
    most = larger(most, fabsf(job.upstream_of<float>(b)));
  }
  constexpr int most_arcs_at_a_symbol = 2;  // The constrained topology uses a blank twice.
  most *= static_cast<float>(most_arcs_at_a_symbol * p.variant.label_weight);
  constexpr int target_exponent = 14;  // One below float16's highest.
  constexpr float extreme = 0x1p100F;  // Past this, or its inverse, the gain might not fit a float.
  *gain = most > 1 / extreme && most < extreme ? ldexpf(1, target_exponent - ilogbf(most)) : 1;
}

/// A warp has a row.
template <class Real>
__global__ void __launch_bounds__(joint_threads)
    start_input(const __grid_constant__ JointJob job, const InputSums input) {
  const int64_t row = thread_in_grid() / warp_size;
  if (row >= input.count) return;
  const bool is_nan = !has_forward(job) ||
                      job.gradient_is_nan(input.of_encoder, row / input.rows, row % input.rows);
  for (int64_t h = threadIdx.x % warp_size; h < input.width; h += warp_size) {
    static_cast<Real*>(input.sums)[row * input.width + h] =
        static_cast<Real>(is_nan ? not_a_number : 0);
  }
}

template <class Real>
__global__ void __launch_bounds__(joint_threads)
    start_block(const __grid_constant__ JointJob job, const __grid_constant__ Scratch scratch) {
  const int64_t i = thread_in_grid(), block = job.problem.tiling.block;
  const auto start = static_cast<Real>(
      !has_forward(job) || job.workspace.header->nan_utterances != 0 ? not_a_number : 0);
  if (i < block * scratch.hidden) static_cast<Real*>(scratch.weight_sums)[i] = start;
  if (i < block) static_cast<Real*>(scratch.bias_sums)[i] = start;
}

/// `count` cells of a frame or a column, by their rows.
struct Line {
  int64_t first, step;
  int32_t count;
};

/// The sum, from element h on, over those of a line's cells that the tile has. The whole warp
/// calls.
template <class Real>
__device__ __forceinline__ Quad<Real> sum_line(const JointJob& job, const Tile& tile, Line line,
                                               int64_t h) {
  constexpr int batch = 4;  // Cells whose loads leave before the first is waited for.
  const Real* gradients = static_cast<const Real*>(tile.scratch.input_gradients) + h;
  const auto lane = static_cast<int32_t>(threadIdx.x) % warp_size;
  Quad<Real> sum{};
  for (int32_t first = 0; first < line.count; first += warp_size) {
    int32_t index = -1;
    if (first + lane < line.count) {
      index = job.workspace.positions[line.first + (first + lane) * line.step] -
              static_cast<int32_t>(tile.first);
    }
    for (unsigned left = __ballot_sync(whole_warp, index >= 0 && index < tile.rows); left != 0;) {
      Quad<Real> loaded[batch];
      bool real[batch];
      const int any = __ffs(left) - 1;
#pragma unroll
      for (int k = 0; k < batch; ++k) {
        real[k] = left != 0;
        const int32_t own = __shfl_sync(whole_warp, index, real[k] ? __ffs(left) - 1 : any);
        loaded[k] = Quad<Real>::load(gradients + own * tile.scratch.hidden);
        left &= left - 1;  // Clears the lowest bit.
      }
#pragma unroll
      for (int k = 0; k < batch; ++k) sum = real[k] ? sum + loaded[k] : sum;
    }
  }
  return sum;
}

/// A warp has a span of a frame's row, or of a column's, that the tile's cells may touch. Only the
/// device knows which those are, so `warps` in all stride over them.
template <class Real>
__global__ void __launch_bounds__(joint_threads, 2)
    add_to_input(const __grid_constant__ JointJob job, const __grid_constant__ Tile tile,
                 const InputSums input, int64_t warps) {
  const int64_t count = listed(job),
                end = tile.first + tile.rows < count ? tile.first + tile.rows : count;
  if (end <= tile.first) return;
  const JointCell low = job.cell_of(job.workspace.list[tile.first]);
  const JointCell high = job.cell_of(job.workspace.list[end - 1]);
  const int64_t spans = divide_up(input.width, warp_span), columns = job.problem.columns;
  const int64_t first_row = low.b * input.rows + (input.of_encoder ? low.t : 0);
  const int64_t end_row = high.b * input.rows + (input.of_encoder ? high.t + 1 : input.rows);
  for (int64_t i = first_row * spans + thread_in_grid() / warp_size; i < end_row * spans;
       i += warps) {
    const auto row = static_cast<int32_t>(i / spans), b = row / input.rows,
               index = row % input.rows;
    const Lattice lattice = job.lattices.utterances[b].lattice;
    if (index >= (input.of_encoder ? lattice.frames : lattice.width())) continue;
    const int32_t t = input.of_encoder ? index : (b == low.b ? low.t : 0);
    const int64_t frame = (int64_t{b} * job.problem.frames + t) * columns;
    const Line line = input.of_encoder ? Line{frame, 1, lattice.width()}
                                       : Line{frame + index, columns,
                                              (b == high.b ? high.t + 1 : lattice.frames) - t};
    const int64_t h = i % spans * warp_span + threadIdx.x % warp_size * quad;
    const Quad<Real> sum = sum_line<Real>(job, tile, line, h < input.width ? h : 0);
    Real* sums = static_cast<Real*>(input.sums) + row * input.width;
    if (h < input.width) (sum + Quad<Real>::load(sums + h)).store(sums + h);
  }
}

}  // namespace

void launch_start_inputs(const JointJob& job, const Scratch& scratch, cudaStream_t stream) {
  launch("choosing the gain", choose_gain, 1, warp_size, stream, job, scratch.gain);
  const auto kernel = job.problem.is_float64() ? start_input<double> : start_input<float>;
  for (const bool of_encoder : {true, false}) {
    const InputSums input(job, scratch, of_encoder);
    launch("starting the sums", kernel, divide_up(input.count, joint_warps), joint_threads, stream,
           job, input);
  }
}

void launch_start_block(const JointJob& job, const Scratch& scratch, cudaStream_t stream) {
  const auto kernel = job.problem.is_float64() ? start_block<double> : start_block<float>;
  launch("starting the sums", kernel,
         divide_up(job.problem.tiling.block * scratch.hidden, joint_threads), joint_threads, stream,
         job, scratch);
}

void launch_add_to_inputs(const JointJob& job, const Tile& tile, cudaStream_t stream) {
  const auto kernel = job.problem.is_float64() ? add_to_input<double> : add_to_input<float>;
  for (const bool of_encoder : {true, false}) {
    const InputSums input(job, tile.scratch, of_encoder);
    const int64_t warps = input.count * divide_up(input.width, warp_span);
    constexpr int64_t enough_blocks = 1024;  // Several for each multiprocessor of a large card.
    const int64_t blocks = std::min(divide_up(warps, joint_warps), enough_blocks);
    launch("the inputs' gradient kernel", kernel, blocks, joint_threads, stream, job, tile, input,
           blocks * joint_warps);
  }
}

}  // namespace transduct::detail::cuda
