// Hotwords are phrases that the caller wants favoured. A hypothesis's rank in the beam gets a boost
// for each of its tokens that lies in one, and an Aho-Corasick automaton finds those tokens as they
// are emitted. A token counts once, however many phrases cover it.
#pragma once

#include <unordered_map>

#include "decode/networks/arcs.hpp"

namespace transduct::detail::decode {

/// The automaton's state after a token sequence: what the sequence has completed, and what it has
/// begun.
struct Match {
  int32_t node = 0;          // The node of the sequence's longest suffix that begins a phrase.
  int32_t pending = 0;       // How many tokens of that suffix lie in no whole phrase.
  int64_t covered = 0;       // How many tokens of the whole sequence lie in a whole phrase.
  std::uint64_t recent = 0;  // Bit i is set if the token i places before the last is covered.
};

class Hotwords {
 public:
  /// Throws if the options exceed a limit of decoder.hpp, or if a phrase holds a token that is no
  /// label.
  Hotwords(const DecoderOptions& options, const ArcRules& rules);

  bool empty() const { return edges_.empty(); }
  /// The number of tokens in the longest phrase, or 0 if there is none.
  int32_t longest() const { return nodes_.back().depth; }

  /// The state after one more token.
  Match after(const Match& match, int32_t token) const;
  /// The boost for the phrases that are complete. A sequence never loses it.
  double earned(const Match& match) const { return boost_ * static_cast<double>(match.covered); }
  /// The earned boost, plus the boost for each `pending` token. That part keeps the sequence in the
  /// beam long enough to complete the phrase, and is lost if it does not.
  double promised(const Match& match) const { return earned(match) + boost_ * match.pending; }

  /// Whether the last token goes on with a phrase that had begun before it.
  bool continues(const Match& match) const { return nodes_[match.node].depth > 1; }
  /// The tokens that would make `continues` hold next, each listed once.
  std::vector<int32_t> continuations(const Match& match) const;
  /// A bound on what is `promised` after any token.
  double most_after_any(const Match& match) const { return promised(match) + boost_; }
  /// A bound on what is `promised` after any token that is not among the `continuations`.
  double most_after_others(const Match& match) const {
    return empty() ? 0 : earned(match) + boost_;
  }

 private:
  /// A node of the trie: a token sequence that begins a phrase. Nodes are stored in order of
  /// length, and node 0 is the empty sequence.
  struct Node {
    int32_t depth;
    int32_t fallback;                   // The node of the longest proper suffix that has a node.
    int32_t phrase;                     // The length of the longest suffix that is a whole phrase.
    int32_t token;                      // The sequence's last token.
    int32_t first_child, next_sibling;  // 0 if there is none.
  };

  static std::uint64_t edge(int32_t node, int64_t token) {
    return (static_cast<std::uint64_t>(node) << 32) + token;
  }
  /// The node of the longest suffix of `node`'s sequence and `token` that begins a phrase.
  int32_t follow(int32_t node, int64_t token) const;

  double boost_;  // In nats for each token.
  std::vector<Node> nodes_{Node{}};
  std::unordered_map<std::uint64_t, int32_t> edges_;  // From `edge(node, token)` to the child.
};

}  // namespace transduct::detail::decode
