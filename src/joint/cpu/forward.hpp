// Forward: one product, whose tiles become reduced rows while they are in the cache.
#pragma once

#include "joint/cpu/pass.hpp"
#include "kernels/cpu/normaliser.hpp"
#include "lattice/cpu/cell_batch.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// Moves a tile's own symbols to its cells' reduced rows, and adds the rest of the block to their
/// sums over the others.
template <class Real>
void reduce_tile(const Pass<Real>& pass, const Tile<Real>& tile, SymbolBlock block) {
  constexpr int count = lanes<Real>;
  constexpr auto masked = static_cast<Real>(-infinity);
  const JointJob& job = pass.job;
  auto* others_largest = static_cast<Real*>(job.workspace.others_largest);
  auto* others_rest = static_cast<Real*>(job.workspace.others_rest);
  // The tile is in the cache, and to fetch ahead would take lines from the next worker's tile.
  RowNormaliser<Real, true> normalise(pass.columns_of(block), /*row_stride=*/0, 1);
  int64_t offsets[count];
  write_progression<int64_t>(offsets, count, 0, tile.logits.stride);
  for (int first = 0; first < tile.count; first += count) {
    const int rows = tile.count - first < count ? tile.count - first : count;
    const int32_t* cells = tile.cells + first;
    Real largest[count] = {}, rest[count] = {};
    for (int i = 0; i < rows; ++i) {
      Real* logits = tile.logits.row(first + i);
      Real* reduced = job.reduced_row<Real>(cells[i]);
      if (block.first == 0) {
        reduced[reduced_label] = masked;
      } else {
        largest[i] = others_largest[cells[i]];
        rest[i] = others_rest[cells[i]];
      }
      job.for_own_symbols(block, job.cell_of(cells[i]), [&](int32_t v, int32_t column) {
        reduced[column] = logits[v];
        logits[v] = masked;
      });
    }
    Normalisers<Real> sum = normalise({tile.logits.row(first), offsets}, rows);
    if (block.first > 0) sum.add({load(largest), load(rest)});
    for (int i = 0; i < rows; ++i) {
      others_largest[cells[i]] = sum.largest[i];
      others_rest[cells[i]] = sum.rest[i];
    }
  }
}

template <class Real>
void forward_as(const JointJob& job, bool over_shortlists) {
  const Pass<Real> pass{job};
  // For the list's entries [first, end).
  const auto reduce_block = [&](SymbolBlock block, int64_t first, int64_t end) {
    pass.pack_block(block, false);
    pass.for_each_tile(first, end, [&](int64_t, const Tile<Real>& tile) {
      pass.make_logits(tile, block);
      reduce_tile(pass, tile, block);
    });
  };
  if (!over_shortlists) {
    job.for_each_block(
        [&](SymbolBlock block) { reduce_block(block, 0, job.workspace.header->listed); });
    return;
  }
  for (int64_t b = 0; b < job.problem.batch; ++b) {
    const Progress& own = job.workspace.progress[b];
    job.for_each_block(job.shortlist_of(b), own.shortlist_size, [&](SymbolBlock block) {
      reduce_block(block, own.first, int64_t{own.first} + own.count);
    });
  }
}

inline void joint_forward(const JointJob& job, bool over_shortlists) {
  if (job.problem.is_float64()) return forward_as<double>(job, over_shortlists);
  forward_as<float>(job, over_shortlists);
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
