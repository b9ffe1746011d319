// Forward: one product, whose tiles become reduced rows while they are in the cache.
#pragma once

#include "joint/cpu/pass.hpp"
#include "kernels/cpu/normaliser.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// Until the last block, `others` and the reduced row's entry for them hold their normaliser.
template <class Real>
void reduce_tile(const Pass<Real>& pass, const Tile<Real>& tile, SymbolBlock block) {
  constexpr int count = lanes<Real>;
  const JointJob& job = pass.job;
  auto* others = static_cast<Real*>(job.workspace.others);
  RowNormaliser<Real, true> normalise(pass.columns_of(block), tile.logits.stride, 1);
  for (int first = 0; first < tile.count; first += count) {
    const int rows = tile.count - first < count ? tile.count - first : count;
    const int32_t* cells = tile.cells + first;
    Real largest[count] = {}, rest[count] = {};
    for (int i = 0; i < rows; ++i) {
      Real* logits = tile.logits.row(first + i);
      Real* reduced = job.reduced_row<Real>(cells[i]);
      if (block.first == 0) {
        reduced[reduced_label] = static_cast<Real>(-infinity);
      } else {
        largest[i] = others[cells[i]];
        rest[i] = reduced[reduced_others];
      }
      pass.for_own_symbols(
          block, job.label_of(job.cell_of(cells[i])), [&](int32_t v, int32_t column) {
            reduced[column] = std::exchange(logits[v], static_cast<Real>(-infinity));
          });
    }
    Normalisers<Real> sum = normalise(tile.logits.row(first), rows);
    if (block.first > 0) sum.add({load(largest), load(rest)});
    store(largest, sum.largest);
    store(rest, sum.rest);
    if (block.first + block.count == pass.p.symbols) {
      TRANSDUCT_UNROLL for (int lane = 0; lane < count; lane += lanes<double>) {
        const Doubles terms = to_doubles(sum.rest, lane);  // Its NaN must reach the result.
        const Doubles logit = to_doubles(sum.largest, lane) + log1p(terms) + terms * 0;
        store(largest + lane, logit);
        store(rest + lane, logit);
      }
    }
    for (int i = 0; i < rows; ++i) {
      others[cells[i]] = largest[i];
      job.reduced_row<Real>(cells[i])[reduced_others] = rest[i];
    }
  }
}

template <class Real>
void forward_as(const JointJob& job) {
  const Pass<Real> pass{job};
  job.for_each_block([&](SymbolBlock block) {
    pass.pack_block(block, false);
    pass.for_each_tile(0, job.workspace.header->listed, [&](int64_t, const Tile<Real>& tile) {
      pass.make_logits(tile, block);
      reduce_tile(pass, tile, block);
    });
  });
}

inline void joint_forward(const JointJob& job) {
  job.problem.is_float64() ? forward_as<double>(job) : forward_as<float>(job);
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
