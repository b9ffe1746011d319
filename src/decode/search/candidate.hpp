// One token sequence in the beam, with all the paths that spell it.
#pragma once

#include <map>

#include "decode/search/search.hpp"

namespace transduct::detail::decode {

/// All the paths of a candidate that stand at one frame, merged into one entry.
struct Paths {
  int64_t frame;
  int64_t symbols;    // How many tokens the paths have emitted at that frame, for `max_symbols`.
  double score;       // The log of their total probability.
  double best_score;  // The log-probability of the best of them.
  std::vector<Emission> emissions;  // The best path's tokens, after those that are settled.
};

/// A cell's `Scores`, with a copy of the logits that they point to. Which labels can enter the beam
/// is not known until the round at the cell's frame.
struct ScoredCell {
  explicit ScoredCell(Scores given);

  Scores scores;
  std::shared_ptr<float[]> memory;  // Holds what `scores` points to. Copies of a search share it.
};

/// A token sequence in the beam.
struct Candidate {
  std::shared_ptr<Prefix> prefix;
  std::uint64_t hash = 0, parent_hash = 0;  // Of its tokens, and of all but the last of them.
  Match match{};                            // The hotword automaton's state after the tokens.
  std::vector<Paths> paths{};
  std::map<int64_t, ScoredCell> cells{};  // By frame.

  /// The log of the total probability of its paths.
  double score() const;
  /// The entry with the greatest score. `paths` must not be empty.
  const Paths& likeliest() const;
  /// Whether some of the paths stand at this frame.
  bool waits_at(int64_t frame) const;
  /// Removes and returns the paths that stand at `frame`. `waits_at(frame)` must hold.
  Paths take(int64_t frame);
  /// Adds the paths that `from` and one more arc make. The arc emits `label`, or a blank if that is
  /// null.
  void add(const Paths& from, ScoredArc arc, const Label* label);
};

/// The hash of a token sequence, from that of all its tokens but the last.
inline std::uint64_t hash_after(std::uint64_t hash, int32_t token) {
  constexpr std::uint64_t golden_ratio = 0x9E3779B97F4A7C15U;
  const std::uint64_t product = (hash + token + 1) * golden_ratio;
  return product ^ (product >> 32);
}

/// Calls `visit(label, after)`, where `after` is `match` followed by the label, for each label
/// whose score and promised boost together are above `floor()`, and perhaps for others. The floor
/// may rise.
template <class Floor, class Visit>
void for_boosted_labels(const Scores& scores, const Match& match, const Hotwords& hotwords,
                        const Floor& floor, const Visit& visit) {
  // The few labels that can keep a large boost go first. The rest can gain little, so most of them
  // are ruled out by their score alone.
  const double continued_boost = hotwords.most_after_any(match);
  for (const int32_t token : hotwords.continuations(match)) {
    const Label label = scores.label(token);
    if (label.score + continued_boost >= floor()) visit(label, hotwords.after(match, token));
  }
  const double greatest_boost = hotwords.most_after_others(match);
  double least = floor() - greatest_boost;
  scores.for_labels_above(least, [&](Label label) {
    const Match after = hotwords.after(match, label.token);
    if (!hotwords.continues(after)) visit(label, after);
    least = floor() - greatest_boost;
  });
}

/// Whether a label is the likeliest in its cell, or among the `count` others that score best after
/// `match`, boost included.
bool is_leading(Label label, const Scores& scores, const Match& match, const Hotwords& hotwords,
                int64_t count);

/// Moves the leading emissions that all paths share to `settled`, since no later round can change
/// them. First it drops the paths that parted from the first candidate's likeliest path more than
/// `horizon` tokens ago.
void settle(std::vector<Candidate>& beam, int64_t horizon, std::vector<Emission>& settled);

}  // namespace transduct::detail::decode
