// One read of the logits gives each cell's normaliser and the scores of its arcs.
#include "kernels/cuda/normaliser.cuh"
#include "lattice/cuda/arc_writer.cuh"
#include "lattice/scoring.hpp"
#include "loss/cuda/stages.hpp"
#include "loss/cuda/tiles.cuh"

namespace transduct::detail::cuda {
namespace {

/// Adds to `sum` the part of `count` logits that falls to lane `member` of a group of `size`.
template <class Element, class Real = RealOf<Element>>
__device__ __forceinline__ void read_row(const LossJob& job, const Element* row, int32_t count,
                                         int member, int size, Normaliser<Real>& sum) {
  constexpr int pack_size = Split<Element>::pack_size;
  const int64_t stride = job.in.strides.symbol;
  const Split<Element> split(row, count, stride == 1);
  // Asked for now and used last, so that it does not cost a trip to memory of its own.
  Element first_loose{};
  if (member < split.loose) first_loose = row[split.loose_symbol(member) * stride];

  for (int32_t first = member; first < split.packs; first += packs_in_flight * size) {
    uint4 words[packs_in_flight];
#pragma unroll
    for (int k = 0; k < packs_in_flight; ++k) {
      const int32_t pack = first + k * size;
      words[k] = masked_word<Element>();
      if (pack < split.packs) words[k] = load_word(row + split.head + pack * pack_size);
    }
    Real values[packs_in_flight * pack_size];
#pragma unroll
    for (int k = 0; k < packs_in_flight; ++k) {
      const auto pack = Pack<Element, pack_size>::from(words[k]);
#pragma unroll
      for (int i = 0; i < pack_size; ++i) {
        values[k * pack_size + i] = to_real(pack.elements[i]);
      }
    }
    sum.add(Normaliser<Real>::of(values));
  }

  if (member < split.loose) sum.add(Normaliser<Real>::of(to_real(first_loose)));
  for (int32_t i = member + size; i < split.loose; i += size) {
    sum.add(Normaliser<Real>::of(to_real(row[split.loose_symbol(i) * stride])));
  }
}

/// For each lane that `asks`, the sum of its row's terms but for its two arcs'. The whole warp
/// calls.
template <class Element>
__device__ __forceinline__ float sum_other_terms(const LossJob& job, bool asks, int64_t offset,
                                                 int32_t label, float largest) {
  const Problem& p = job.problem;
  float own = 0;
  for (unsigned left = __ballot_sync(whole_warp, asks); left != 0; left &= left - 1) {
    const int lane = __ffs(left) - 1;
    const Element* row =
        static_cast<const Element*>(job.logits) + __shfl_sync(whole_warp, offset, lane);
    const int32_t skipped = __shfl_sync(whole_warp, label, lane);
    const float top = __shfl_sync(whole_warp, largest, lane);
    float sum = 0;
#pragma unroll 4
    for (int32_t v = lane_index(); v < p.tokens; v += warp_size) {
      const float term = exp_of(to_real(row[v * job.in.strides.symbol]) - top);
      sum += v == p.blank || v == skipped ? 0 : term;
    }
    for (int distance = warp_size / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(whole_warp, sum, distance);
    }
    if (lane == lane_index()) own = sum;
  }
  return own;
}

/// The most blocks to a multiprocessor that leave the kernel enough registers not to spill.
template <class Element>
constexpr int scoring_blocks = std::is_same_v<Element, double> ? 3 : 6;

template <class Element>
__global__ void __launch_bounds__(tile_threads, scoring_blocks<Element>)
    scores(const __grid_constant__ LossJob job, const Tiling tiling) {
  using Real = RealOf<Element>;
  const Problem& p = job.problem;
  const Workspace& w = job.workspace;
  const auto* logits = static_cast<const Element*>(job.logits);

  const int64_t row = owned_row(p, tiling);
  Place place{};
  int32_t u = 0;
  bool wanted = false;
  if (row >= 0) {
    place = place_of(job, row);
    u = job.first_column(place.b, place.t) + place.u;
    wanted = w.utterances[place.b].state == State::ordinary && job.is_cell(place.b, place.t, u);
  }
  const unsigned wanted_rows = __ballot_sync(whole_warp, wanted);
  if (wanted_rows == 0) return;
  int64_t offset = 0;
  int32_t label = p.blank;
  Element blank_logit{}, label_logit{};
  if (wanted) {
    offset = job.offset_of(job.in.strides, row, place.b, place.t, place.u);
    blank_logit = logits[offset + p.blank * job.in.strides.symbol];
    label = w.labels_of(place.b)[u];
    label_logit = logits[offset + label * job.in.strides.symbol];
  }

  const int lane = lane_index(), size = tiling.group_size, groups = tiling.groups();
  const int group = lane / size, member = lane % size;
  Normaliser<Real> own;
  for (int first = 0; first < tiling.rows; first += groups) {
    const int64_t start = __shfl_sync(whole_warp, offset, first + group);
    Normaliser<Real> sum;
    if ((wanted_rows >> (first + group) & 1U) != 0) {
      // HAT's softmax leaves out blank, so it is made of the tokens before it and those after it.
#pragma unroll 1
      for (int32_t from = 0; from < p.tokens;) {
        const int32_t end = p.variant.hat && from == 0 ? p.blank : p.tokens;
        read_row(job, logits + start + from * job.in.strides.symbol, end - from, member, size, sum);
        from = end + 1;
      }
    }
    sum.add_lanes(size);
    sum = sum.from_lane((lane - first) * size & (warp_size - 1));
    if (lane >= first && lane < first + groups) own = sum;
  }
  double precise_rest = larger(own.rest, Real{0});
  if constexpr (std::is_same_v<Real, float>) {
    const float lesser = smaller(to_real(blank_logit), to_real(label_logit));
    const float term = exp_of(lesser - own.largest);
    const bool split =
        !p.variant.hat && label != p.blank && term > split_floor && own.rest < split_ratio * term;
    const float others = sum_other_terms<Element>(job, split, offset, label, own.largest);
    if (split) precise_rest = others + exp(static_cast<double>(lesser) - own.largest);
  }
  if (!wanted) return;

  Utterance& utterance = w.utterances[place.b];
  const int64_t cell = utterance.cell(place.t, u);
  static_cast<Real*>(job.largest)[cell] = own.largest;
  static_cast<Real*>(job.rest)[cell] = larger(own.rest, Real{0});
  // In doubles: rounding a score of -10 to float would cost more than all other steps together.
  const TokenLogits<double> tokens{to_real(blank_logit), to_real(label_logit),
                                   p.fused_log_softmax ? own.largest : 0,
                                   p.fused_log_softmax ? log1p(precise_rest) : 0};
  const auto duration_logit = [&](int32_t j) -> double {
    return to_real(logits[offset + p.duration_column(j) * job.in.strides.symbol]);
  };
  const double nan_if_bad =
      score_arcs<Math>(p, tokens, job.earliness(place.b, place.t), duration_logit,
                       ArcWriter{w, cell, utterance.slot(place.t, u)});
  if (isnan(nan_if_bad + own.rest)) utterance.saw_not_finite = 1;
}

}  // namespace

void launch_scores(const LossJob& job, cudaStream_t stream) {
  const Tiling tiling = Tiling::of(job);
  visit_element(job.in.dtype, [&](auto element) {
    launch("the scores kernel", scores<decltype(element)>, tiling.blocks(job.problem), tile_threads,
           stream, job, tiling);
  });
}

}  // namespace transduct::detail::cuda
