// Which of a hypothesis's tokens lie in hotwords, by an Aho-Corasick automaton. A token counts once
// however many phrases cover it.
#pragma once

#include <unordered_map>

#include "decode/networks/arcs.hpp"

namespace transduct::detail::decode {

/// The hotwords that a token sequence has completed, and the one that it has begun.
struct Match {
  int32_t node = 0;          // Its longest suffix that begins a phrase.
  int32_t pending = 0;       // The tokens of that suffix that lie in no whole phrase.
  int64_t covered = 0;       // All its tokens that lie in a whole phrase.
  std::uint64_t recent = 0;  // Bit i: the token i before the last one is covered.
};

class Hotwords {
 public:
  /// Throws past the limits, and for a token that is no label.
  Hotwords(const DecoderOptions& options, const ArcRules& rules);

  bool empty() const { return edges_.empty(); }
  /// The tokens in the longest phrase.
  int32_t longest() const { return nodes_.back().depth; }

  Match after(const Match& match, int32_t token) const;
  /// The boost of the whole phrases, which stays.
  double earned(const Match& match) const { return boost_ * static_cast<double>(match.covered); }
  /// That and the boost of a phrase that has begun, which is taken back if it is not completed.
  double promised(const Match& match) const { return earned(match) + boost_ * match.pending; }

  /// Whether the last token goes on with a phrase that had begun before it.
  bool continues(const Match& match) const { return nodes_[match.node].depth > 1; }
  /// Each token after which `continues` holds, once.
  std::vector<int32_t> continuations(const Match& match) const;
  /// The most that is `promised` after any other token.
  double most_after_others(const Match& match) const {
    return empty() ? 0 : earned(match) + boost_;
  }

 private:
  /// A token sequence that begins a phrase. Nodes are in order of depth; the first is empty.
  struct Node {
    int32_t depth;
    int32_t fallback;                   // Its longest proper suffix that is a node.
    int32_t phrase;                     // The length of its longest suffix that is a whole phrase.
    int32_t token;                      // Its last.
    int32_t first_child, next_sibling;  // 0 if there is none.
  };

  static std::uint64_t edge(int32_t node, int64_t token) {
    return (static_cast<std::uint64_t>(node) << 32) + token;
  }
  int32_t follow(int32_t node, int64_t token) const;

  double boost_;
  std::vector<Node> nodes_{Node{}};
  std::unordered_map<std::uint64_t, int32_t> edges_;
};

}  // namespace transduct::detail::decode
