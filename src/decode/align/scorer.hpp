// Runs the networks for the cells of a band.
#pragma once

#include "decode/align/band.hpp"
#include "decode/frames.hpp"
#include "decode/model.hpp"

namespace transduct::detail::decode {

class BandScorer {
 public:
  /// Runs the predictor over the whole transcript, once for each column. The four arguments must
  /// outlive the scorer.
  BandScorer(const Model& model, const Frames& frames, std::span<const int32_t> transcript,
             std::span<const Emission> heard);

  /// Makes the absent cells of the columns [first, end) bounded. Their shortlist has those columns'
  /// tokens, and the tokens that were heard at their frames. If the vocabulary is too small for a
  /// shortlist to save time, the cells are made exact instead.
  void bound(Band& band, int32_t first, int32_t end);
  /// Scores the cells over the whole vocabulary.
  void make_exact(Band& band, std::span<const BandCell> cells);

 private:
  /// Scores the cells with `joiner`, and gives them `state`. `place_of(column)` is the number by
  /// which that joiner knows the column's token.
  template <class PlaceOf>
  void score(Band& band, std::span<const BandCell> cells, const Joiner& joiner, CellState state,
             const PlaceOf& place_of);

  const Joiner& joiner_;
  const Frames& frames_;
  std::span<const int32_t> transcript_;
  std::span<const Emission> heard_;
  std::vector<float> predicted_;  // [tokens + 1, H]: the predictor's output for each column.
  std::vector<float> frame_;
  JoinerRows rows_;
};

}  // namespace transduct::detail::decode
