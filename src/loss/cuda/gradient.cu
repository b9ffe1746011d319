// One read of the logits and one write of the gradient, which may be the same memory.
#include "kernels/cuda/elements.cuh"
#include "lattice/flows.hpp"
#include "loss/cuda/stages.hpp"
#include "loss/cuda/tiles.cuh"

namespace transduct::detail::cuda {
namespace {

/// A row's gradient is min(exp(logit - largest) * weight, clamp) * scale. With a weight of 0 the
/// row is not read, and is filled with `scale`.
template <class Real>
struct Recipe {
  int64_t in = 0, out = 0;  // Offsets of the row.
  Real largest = 0, weight = 0, scale = 0;

  __device__ __forceinline__ Real operator()(Real logit, Real clamp) const {
    return weight == 0 ? scale : smaller(exp_of(logit - largest) * weight, clamp) * scale;
  }

  __device__ __forceinline__ Recipe from_lane(int lane) const {
    return {__shfl_sync(whole_warp, in, lane), __shfl_sync(whole_warp, out, lane),
            __shfl_sync(whole_warp, largest, lane), __shfl_sync(whole_warp, weight, lane),
            __shfl_sync(whole_warp, scale, lane)};
  }
};

/// The gradient at a row's blank and label, which is written over the row's.
template <class Real>
struct Patch {
  int32_t label = -1;  // -1 if the row has none.
  Real at_label = 0, at_blank = 0;
};

template <class In, class Real>
__device__ __forceinline__ void plan_row(const LossJob& job, int64_t row, Recipe<Real>& recipe,
                                         Patch<Real>& patch) {
  const Problem& p = job.problem;
  const Workspace& w = job.workspace;
  // To throw for a workspace that forward did not leave, the host would have to wait for the GPU.
  // The gradient is NaN instead.
  const bool has_forward = job.has_posteriors();
  const Place place = has_forward || !p.packed ? place_of(job, row) : Place{};
  recipe.in = job.offset_of(job.in.strides, row, place.b, place.t, place.u);
  recipe.out = job.offset_of(job.out.strides, row, place.b, place.t, place.u);
  const Utterance utterance = has_forward ? w.utterances[place.b] : unplaced_utterance();
  const int32_t u = job.first_column(place.b, place.t) + place.u;
  const bool inside = has_forward && job.is_cell(place.b, place.t, u);
  if (utterance.gradient_is_nan(inside)) recipe.scale = static_cast<Real>(not_a_number);
  if (utterance.state != State::ordinary || !inside) return;

  const int64_t slot = utterance.slot(place.t, u), cell = utterance.cell(place.t, u);
  const Flows<double> precise = flows_at(job, utterance, place.t, u, slot);
  if (p.fused_log_softmax && precise.total() <= job.negligible_occupancy()) return;
  const Flows<Real> flows{static_cast<Real>(precise.blank), static_cast<Real>(precise.label),
                          static_cast<Real>(precise.others)};
  const Real largest = static_cast<const Real*>(job.largest)[cell];
  const Real rest = static_cast<const Real*>(job.rest)[cell];
  const Real scale = job.upstream ? static_cast<const Real*>(job.upstream)[place.b] : 1;
  const int32_t label = w.labels_of(place.b)[u];
  AtArcs<Real> logits{};
  if (p.fused_log_softmax) {
    const Real weight = row_weight(p, flows, rest);
    recipe = {recipe.in, recipe.out, largest, weight, weight == 0 ? 0 : scale};
    const In* in = static_cast<const In*>(job.logits) + recipe.in;
    logits = {to_real(in[p.blank * job.in.strides.symbol]),
              to_real(in[label * job.in.strides.symbol])};
  }
  const AtArcs<Real> values =
      gradient_at_arcs<Math>(p, flows, logits, largest, rest, label == p.blank);
  const auto clamp = static_cast<Real>(p.clamp);
  patch = {label, larger(-clamp, smaller(clamp, values.label)) * scale,
           larger(-clamp, smaller(clamp, values.blank)) * scale};
}

/// The part of a row that falls to lane `member` of a group of `size`. Each element is read and
/// then written by one lane, so the two tensors may be one.
template <class In, class Out, class Real>
__device__ __forceinline__ void write_row(const LossJob& job, const Recipe<Real>& recipe,
                                          int member, int size) {
  constexpr int pack_size = Split<In>::pack_size;
  const Problem& p = job.problem;
  const In* in = static_cast<const In*>(job.logits) + recipe.in;
  Out* out = static_cast<Out*>(job.gradient) + recipe.out;
  const int64_t in_stride = job.in.strides.symbol, out_stride = job.out.strides.symbol;
  const Split<In> split(in, p.symbols, in_stride == 1 && out_stride == 1);
  const bool reads = recipe.weight != 0,
             aligned = Pack<Out, pack_size>::is_aligned(out + split.head);
  const auto clamp = static_cast<Real>(p.clamp);
  // Asked for now and used last, so that it does not cost a trip to memory of its own.
  In loose{};
  if (reads && member < split.loose) loose = in[split.loose_symbol(member) * in_stride];

  for (int32_t first = member; first < split.packs; first += packs_in_flight * size) {
    uint4 words[packs_in_flight] = {};
    if (reads) {
#pragma unroll
      for (int k = 0; k < packs_in_flight; ++k) {
        // With no branch of their own, the loads all leave before the first is waited for.
        const int32_t pack = first + k * size < split.packs ? first + k * size : first;
        words[k] = load_word(in + split.head + pack * pack_size);
      }
    }
#pragma unroll
    for (int k = 0; k < packs_in_flight; ++k) {
      if (k > 0 && first + k * size >= split.packs) break;
      const auto logits = Pack<In, pack_size>::from(words[k]);
      Pack<Out, pack_size> values;
#pragma unroll
      for (int i = 0; i < pack_size; ++i) {
        values.elements[i] = from_real<Out>(recipe(to_real(logits.elements[i]), clamp));
      }
      Out* target = out + split.head + (first + k * size) * pack_size;
      if (aligned) {
        values.store(target);
      } else {
#pragma unroll
        for (int i = 0; i < pack_size; ++i) target[i] = values.elements[i];
      }
    }
  }

  for (int32_t i = member; i < split.loose; i += size) {
    if (reads && i != member) loose = in[split.loose_symbol(i) * in_stride];
    out[split.loose_symbol(i) * out_stride] = from_real<Out>(recipe(to_real(loose), clamp));
  }
}

/// Writes a row's gradient at the durations. It looks up the row's cell anew, because carrying that
/// from `plan_row` would cost registers in the losses that have no durations.
template <class Real, class Out>
__device__ __forceinline__ void write_durations(const LossJob& job, int64_t row, Out* out) {
  const Problem& p = job.problem;
  const Place place = place_of(job, row);
  const Utterance& utterance = job.workspace.utterances[place.b];
  const int32_t u = job.first_column(place.b, place.t) + place.u;
  const int64_t cell = utterance.cell(place.t, u), slot = utterance.slot(place.t, u);
  const Real scale = job.upstream ? static_cast<const Real*>(job.upstream)[place.b] : 1;
  const double occupancy = duration_occupancy(job, slot);
#pragma unroll 1
  for (int32_t j = 0; j < p.variant.duration_count; ++j) {
    const auto value = static_cast<Real>(gradient_at_duration(job, cell, slot, j, occupancy));
    out[p.duration_column(j) * job.out.strides.symbol] = from_real<Out>(value * scale);
  }
}

/// The most blocks to a multiprocessor that leave the kernel enough registers not to spill.
template <class In>
constexpr int gradient_blocks = std::is_same_v<In, double> ? 4 : 7;

template <class In, class Out>
__global__ void __launch_bounds__(tile_threads, gradient_blocks<In>)
    gradient(const __grid_constant__ LossJob job, const Tiling tiling) {
  using Real = RealOf<In>;
  const Problem& p = job.problem;
  const int64_t row = owned_row(p, tiling);
  Recipe<Real> own;
  Patch<Real> patch;
  if (row >= 0) plan_row<In>(job, row, own, patch);
  const unsigned rows = __ballot_sync(whole_warp, row >= 0);
  __syncwarp();  // The arcs' logits have been read before other lanes overwrite them.

  const int size = tiling.group_size, group = lane_index() / size, member = lane_index() % size;
  for (int first = 0; first < tiling.rows; first += tiling.groups()) {
    const Recipe<Real> recipe = own.from_lane(first + group);
    if ((rows >> (first + group) & 1U) != 0) write_row<In, Out>(job, recipe, member, size);
  }

  __syncwarp();  // The rows have been written, and are still in the cache.
  if (patch.label >= 0) {
    Out* out = static_cast<Out*>(job.gradient) + own.out;
    out[patch.label * job.out.strides.symbol] = from_real<Out>(patch.at_label);
    out[p.blank * job.out.strides.symbol] = from_real<Out>(patch.at_blank);
    if (p.variant.kind != Durations::none) write_durations<Real>(job, owned_row(p, tiling), out);
  }
}

}  // namespace

void launch_gradient(const LossJob& job, cudaStream_t stream) {
  const Problem& p = job.problem;
  const Tiling tiling = Tiling::of(job);
  visit_elements(job.in.dtype, job.out.dtype, [&](auto in, auto out) {
    launch("the gradient kernel", gradient<decltype(in), decltype(out)>, tiling.blocks(p),
           tile_threads, stream, job, tiling);
  });
}

}  // namespace transduct::detail::cuda
