// Viterbi's algorithm in a band, with two kinds of step that the model's own lattice lacks: a label
// that takes no frame, and a skip.
#pragma once

#include "decode/align/band.hpp"

namespace transduct::detail::decode {

/// A cell of a path, and the arc by which the path leaves it.
struct PathStep {
  BandCell cell;
  bool by_label;
  int32_t duration;
  double score;
  bool is_skip = false;  // No arc: the path passes over `duration` frames of a lull.
};

/// Fills each column's `to_end`, and returns the best path, which is empty if there is none.
///
/// If every label of the model takes a frame, words that were never said would push all the others
/// aside. So in such a model a label may also take no frame, at a penalty so large that a path does
/// so as seldom as the band allows.
///
/// Within a lull (see gaps.hpp) a path may *skip* any number of frames, at a fixed cost. The reason
/// is that the cost of blanks depends on the tokens before them: a model expects an unfinished
/// sentence to go on. Over a long lull that cost outweighs the sound, and the best path would move
/// the words next to the lull to its other side.
std::vector<PathStep> find_best_path(Band& band);

/// Fills each column's `from_start`, with the same steps.
void score_from_start(Band& band);

}  // namespace transduct::detail::decode
