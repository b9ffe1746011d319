#include "decode/search/hotwords.hpp"

#include <bit>

#include "runtime/errors/fail.hpp"
#include "runtime/observation.hpp"

namespace transduct::detail::decode {
namespace {

constexpr int bits_in_recent = std::numeric_limits<decltype(Match::recent)>::digits;
static_assert(max_hotword_tokens <= bits_in_recent);

std::uint64_t lowest_bits(int count) {
  return count == 0 ? 0 : ~std::uint64_t{0} >> (bits_in_recent - count);
}

void check_hotwords(const DecoderOptions& options, const ArcRules& rules) {
  constexpr double greatest_boost = 1000;  // Far past any difference between two tokens' scores.
  require(options.hotword_boost >= 0 && options.hotword_boost <= greatest_boost,
          "hotword_boost is ", options.hotword_boost, ", but must be from 0 to ", greatest_boost);
  require(options.hotwords.size() <= max_hotwords, "there are ", options.hotwords.size(),
          " hotwords; the limit is ", max_hotwords);
  for (std::size_t i = 0; i < options.hotwords.size(); ++i) {
    const std::vector<int64_t>& phrase = options.hotwords[i];
    require(!phrase.empty() && phrase.size() <= max_hotword_tokens, "hotwords[", i, "] has ",
            phrase.size(), " tokens, but must have from 1 to ", max_hotword_tokens);
    for (const int64_t token : phrase) {
      require(rules.is_label(token), "hotwords[", i, "] holds the token ", token,
              ", but must hold tokens from 0 to ", rules.tokens - 1, " that are not blank");
    }
  }
}

}  // namespace

Hotwords::Hotwords(const DecoderOptions& options, const ArcRules& rules)
    : boost_(options.hotword_boost) {
  check_hotwords(options, rules);
  // All phrases grow by a token at a time, so that a new node's suffixes are already there.
  std::vector<int32_t> reached(options.hotwords.size());
  for (int32_t depth = 1; depth <= max_hotword_tokens; ++depth) {
    stop_if_cancelled();
    for (std::size_t i = 0; i < reached.size(); ++i) {
      const std::vector<int64_t>& phrase = options.hotwords[i];
      if (std::ssize(phrase) < depth) continue;
      const int64_t token = phrase[depth - 1];
      const auto [child, is_new] =
          edges_.try_emplace(edge(reached[i], token), static_cast<int32_t>(nodes_.size()));
      if (is_new) {
        const int32_t fallback = depth == 1 ? 0 : follow(nodes_[reached[i]].fallback, token);
        nodes_.push_back({.depth = depth,
                          .fallback = fallback,
                          .phrase = nodes_[fallback].phrase,
                          .token = static_cast<int32_t>(token),
                          .first_child = 0,
                          .next_sibling = nodes_[reached[i]].first_child});
        nodes_[reached[i]].first_child = child->second;
      }
      reached[i] = child->second;
      if (std::ssize(phrase) == depth) nodes_[reached[i]].phrase = depth;
    }
  }
}

int32_t Hotwords::follow(int32_t node, int64_t token) const {
  while (true) {
    const auto child = edges_.find(edge(node, token));
    if (child != edges_.end()) return child->second;
    if (node == 0) return 0;
    node = nodes_[node].fallback;
  }
}

std::vector<int32_t> Hotwords::continuations(const Match& match) const {
  std::vector<int32_t> tokens;
  for (int32_t suffix = match.node; suffix != 0; suffix = nodes_[suffix].fallback) {
    for (int32_t child = nodes_[suffix].first_child; child != 0;
         child = nodes_[child].next_sibling) {
      const int32_t token = nodes_[child].token;
      // A token may continue several suffixes. It is listed for the longest, which `follow` takes.
      const bool is_longest = suffix == match.node || follow(match.node, token) == child;
      if (is_longest) tokens.push_back(token);
    }
  }
  return tokens;
}

Match Hotwords::after(const Match& match, int32_t token) const {
  if (empty()) return match;
  const int32_t next = follow(match.node, token);
  const std::uint64_t before = match.recent << 1;
  const std::uint64_t recent = before | lowest_bits(nodes_[next].phrase);
  return {.node = next,
          .pending = std::popcount(lowest_bits(nodes_[next].depth) & ~recent),
          .covered = match.covered + std::popcount(recent & ~before),
          .recent = recent};
}

}  // namespace transduct::detail::decode
