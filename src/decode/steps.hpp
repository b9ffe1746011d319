// The decoding loop, which serves many searches at once. A *step* gathers the cells that the
// searches ask for, runs the predictor once for the token sequences that are new and the joiner
// once for the cells, and hands each search its scores. The weights are thus read from memory once
// for all utterances, and reading them is most of the time that decoding takes.
#pragma once

#include "decode/frames.hpp"
#include "decode/model.hpp"

namespace transduct::detail::decode {

/// One utterance while it is decoded.
struct Utterance {
  Frames frames;
  std::unique_ptr<Search> search;
  std::vector<Emission> settled{};  // The tokens that can no longer change.

  /// Up to `count` hypotheses, best first, each with `settled` in front. The search must be
  /// finished.
  std::vector<Hypothesis> results(int64_t count) const;
};

/// Runs steps until every search has finished or waits for more frames. As soon as one has, `done`
/// is called with that utterance's index. `beam`, the searches' width, limits how many run
/// together.
void run_searches(const Model& model, int64_t beam, std::span<Utterance> utterances,
                  const std::function<void(int64_t)>& done = {});

}  // namespace transduct::detail::decode
