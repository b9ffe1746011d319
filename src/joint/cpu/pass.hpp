// What the two passes share: a block's weights in strips, and the logits of a tile.
#pragma once

#include <atomic>

#include "joint/cpu/activations.hpp"
#include "joint/cpu/scratch.hpp"
#include "kernels/cpu/tasks.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

/// Some of the listed cells, and the buffers of the worker that has them.
template <class Real>
struct Tile {
  const int32_t* cells;
  int count;
  int rows;  // `count`, rounded up for the kernel. The rows past it are zero.
  Matrix<Real> activations, logits, buffers;
};

/// One pass over the listed cells, forward or backward.
template <class Real>
struct Pass {
  const JointJob& job;
  const JointProblem& p = job.problem;
  const Scratch scratch{p, job.scratch};
  const bool paired = p.product_dtype == DType::bfloat16 && pairs_are_faster();
  const int64_t hidden = round_up(p.hidden, lanes<Real>);

  static Real* reals(void* address) { return static_cast<Real*>(address); }
  static int64_t columns_of(SymbolBlock block) { return round_up(block.count, lanes<Real>); }
  int64_t depth_of(int64_t count) const { return paired ? (count + 1) / 2 : count; }

  Strips<Real> for_logits() const {
    return {reals(scratch.for_logits), round_up(p.hidden, joint_unit), strip_width<Real>};
  }
  Strips<Real> for_inputs() const {
    return {reals(scratch.for_inputs), p.tiling.block, strip_width<Real>};
  }

  /// Calls `task(i, tile)` for i in [0, count), with the buffers of whichever worker is free.
  template <class Task>
  void on_workers(int64_t count, const Task& task) const {
    std::atomic<int64_t> next{0};
    run_tasks(count < p.tiling.workers ? count : p.tiling.workers, [&](int64_t worker) {
      const int64_t rows = p.tiling.tile;
      const Matrix<Real> activations{reals(scratch.activations), scratch.hidden_stride};
      const Matrix<Real> logits{reals(scratch.logits), scratch.block_stride};
      const Matrix<Real> own = activations.from(worker * (rows + 2), 0);
      const Tile<Real> tile{nullptr, 0, 0, own, logits.from(worker * rows, 0), own.from(rows, 0)};
      for (int64_t i = next++; i < count && !should_stop(); i = next++) task(i, tile);
    });
  }

  /// Calls `task(i, tile)` for the tiles of the list's entries [first, end), their activations
  /// made.
  template <class Task>
  void for_each_tile(int64_t first, int64_t end, const Task& task) const {
    const int64_t size = p.tiling.tile;
    on_workers(divide_up(end - first, size), [&](int64_t i, Tile<Real> tile) {
      const int64_t start = first + i * size;
      tile.cells = job.workspace.list + start;
      tile.count = static_cast<int>(end - start < size ? end - start : size);
      tile.rows = static_cast<int>(round_up(tile.count, kernel_rows));
      activate_tile<false>(job, tile.cells, tile.count, tile.activations, tile.buffers);
      clear_rows(tile.activations, tile.count, tile.rows);
      task(i, tile);
    });
  }

  static void clear_rows(Matrix<Real> matrix, int64_t first, int64_t end) {
    std::memset(matrix.row(first), 0, (end - first) * matrix.stride * sizeof(Real));
  }

  /// Packs a block's weights and bias. `both` also packs them for the inputs' gradient.
  void pack_block(SymbolBlock block, bool both) const {
    // A task takes as many rows as the worker's tile holds, up to a few cache lines of each column
    // of a transposed weight.
    constexpr int64_t unit = 16, most_rows = 64;
    const bool is_transposed = p.weight.column_stride != 1 && block.shortlist == nullptr;
    const int64_t step = is_transposed ? std::min<int64_t>(p.tiling.tile, most_rows) : unit;
    on_workers(divide_up(block.count, step), [&](int64_t i, Tile<Real> tile) {
      const Matrix<Real> weights = tile.activations;
      const int64_t first = i * step, count = std::min(block.count - first, step);
      const int64_t rows = round_up(count, unit);
      const int64_t together = block.shortlist == nullptr ? count : 1;
      for (int64_t v = 0; v < count; v += together) {
        copy_rows(p.weight, p.weight.row_offset(0, block.symbol(first + v)), together, p.hidden,
                  weights.from(v, 0));
      }
      for (int64_t v = 0; v < count; ++v) round_to(p.product_dtype, weights.row(v), p.hidden);
      clear_rows(weights, count, rows);
      if (both) {
        pack_rows<strip_width<Real>>(weights, rows, hidden, for_inputs().from(0, depth_of(first)),
                                     paired);
      }
      if (paired) pair_columns(weights, rows, hidden);
      pack_columns(weights, rows, depth_of(p.hidden), for_logits(), first);
    });
    const FloatMode mode;
    Real* bias = reals(scratch.bias);
    std::memset(bias, 0, block.count * sizeof(Real));
    if (p.has_bias && block.shortlist == nullptr) {
      copy_row(p.bias, block.first * p.bias.column_stride, block.count, bias);
    }
    for (int64_t v = 0; p.has_bias && block.shortlist != nullptr && v < block.count; ++v) {
      Real padded[lanes<float>];
      copy_row(p.bias, block.symbol(v) * p.bias.column_stride, 1, padded);
      bias[v] = padded[0];
    }
    for (int64_t v = block.count; v < p.tiling.block; ++v) bias[v] = static_cast<Real>(-infinity);
  }

  /// Writes the tile's logits for a block. Its activations may be overwritten.
  void make_logits(const Tile<Real>& tile, SymbolBlock block) const {
    if (paired) pair_columns(tile.activations, tile.rows, hidden);
    multiply(tile.activations,
             Product<Real>{for_logits(),
                           {reals(scratch.bias), 0},
                           tile.logits,
                           tile.rows,
                           columns_of(block),
                           depth_of(p.hidden)},
             paired);
  }
};

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
