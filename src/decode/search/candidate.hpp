// One token sequence in the beam, with all the paths that spell it.
#pragma once

#include <map>

#include "decode/search/search.hpp"

namespace transduct::detail::decode {

/// The paths of a candidate that go on at one frame, merged.
struct Paths {
  int64_t frame;
  int64_t symbols;  // The tokens that they have emitted at that frame already.
  double score;     // The log of their total probability.
  double best_score;
  std::vector<Emission> emissions;  // Those of the best of them that are not yet final.
};

/// What a candidate keeps of a cell's scores.
struct Expansions {
  CellArcs arcs;
  std::vector<Label> labels;  // Those that could enter the beam.
};

struct Candidate {
  std::shared_ptr<Prefix> prefix;
  std::uint64_t hash = 0;  // Of its tokens.
  Match match{};
  std::vector<Paths> paths{};
  std::map<int64_t, Expansions> cells{};  // By frame.

  /// The log of the total probability of its paths.
  double score() const;
  /// There must be some.
  const Paths& likeliest() const;
  bool waits_at(int64_t frame) const;
  /// Removes and returns the paths that go on at `frame`. There must be some.
  Paths take(int64_t frame);
  /// Merges in the paths `from`, followed by `arc`: with `label`, or if that is null with a blank.
  void add(const Paths& from, Arc arc, const Label* label);
};

/// The hash of a token sequence, from that of all its tokens but the last.
inline std::uint64_t hash_after(std::uint64_t hash, int32_t token) {
  constexpr std::uint64_t golden_ratio = 0x9E3779B97F4A7C15U;
  const std::uint64_t product = (hash + token + 1) * golden_ratio;
  return product ^ (product >> 32);
}

/// The `count` labels that score best after `match`, boost included, and the likeliest one.
std::vector<Label> leading_labels(const Scores& scores, const Match& match,
                                  const Hotwords& hotwords, int64_t count);

/// Moves the emissions that all paths share to `settled`. Before that, it drops the paths that left
/// the first candidate's likeliest one more than `horizon` tokens ago.
void settle(std::vector<Candidate>& beam, int64_t horizon, std::vector<Emission>& settled);

}  // namespace transduct::detail::decode
