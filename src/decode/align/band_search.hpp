// Finds the best path in a band, while computing the whole vocabulary's softmax for few of its
// cells.
//
// Every cell is first *bounded*: its softmax covers only a shortlist of tokens, which can only
// raise its arcs' scores. So a best path that visits only *exact* cells is the best under the true
// scores too. Until the path does, each round makes exact the bounded cells on it, and also its
// *rivals*: the bounded cells whose own best paths come closest to it.
//
// The columns are grouped in *blocks*, and a block that needs another round gets twice as many
// rivals as in its last. Where the transcript is wrong, many paths are about equally bad, and the
// rounds would end only once the whole band was exact. So the exact cells have a budget, and the
// blocks of loops (see loops.hpp) that were not said share a smaller one. A block that needs more
// than is left is *closed*: paths may use only its exact cells from then on.
#pragma once

#include "decode/align/best_path.hpp"
#include "decode/align/scorer.hpp"

namespace transduct::detail::decode {

class BandSearch {
 public:
  /// `in_loop` is `tokens_in_loops` of the transcript. `cell_cost` is the work of making a cell
  /// exact, in floating-point operations.
  BandSearch(Band& band, BandScorer& scorer, const std::vector<bool>& in_loop, int64_t cell_cost);

  /// Grows the band to these columns, and returns its best path, which visits only exact cells. The
  /// path is empty if there is none.
  std::vector<PathStep> best_path(std::span<const FrameRange> columns);
  /// Replaces the skips of `path` (see best_path.hpp) by blanks. Returns the best path that crosses
  /// each skipped stretch between the same two tokens.
  std::vector<PathStep> without_skips(std::vector<PathStep> path);
  /// Whether a wider window could be of use to the token that this step emits. It is of none in a
  /// closed block, or in a loop that was not said.
  bool may_widen(const PathStep& step) const;

 private:
  static constexpr int32_t block_columns = 16;

  struct Block {
    int32_t first, end;  // The block's columns are [first, end).
    bool is_in_loop;     // Whether all the columns' tokens lie in a loop.
    int32_t rounds = 0;  // How often the block was refined.
    bool is_closed = false;
  };

  /// The part of the best path that lies in one block.
  struct Crossing {
    Block* block;
    int64_t steps;  // How many arcs the path takes there.
    std::vector<BandCell> bounded;
    int64_t labels = 0, unlikely_labels = 0;

    /// Whether the block lies in a loop, and its tokens seem not to have been said there.
    bool is_unsaid_loop() const { return block->is_in_loop && 4 * unlikely_labels > 3 * labels; }
  };

  /// Whether the token that a step emits has a low probability there.
  bool is_unlikely(const PathStep& step) const;
  /// Runs rounds until the best path visits only exact cells.
  std::vector<PathStep> search();
  /// The path's crossings of those blocks in which it visits bounded cells.
  std::vector<Crossing> bounded_crossings(std::span<const PathStep> path);
  /// One round: makes the crossings' bounded cells exact, and then their rivals, within the
  /// budgets. The last round closes every block instead of taking rivals.
  void refine(std::vector<Crossing> crossings, bool is_last_round);
  std::vector<BandCell> closest_rivals(const Block& block, int64_t count) const;
  void close(Block& block);

  Band& band_;
  BandScorer& scorer_;
  std::vector<Block> blocks_;
  int64_t cells_left_;       // How many more cells may be made exact. The path's own always are.
  int64_t loop_cells_left_;  // The same budget for loops that were not said.
};

}  // namespace transduct::detail::decode
