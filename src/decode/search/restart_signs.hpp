// The tests by which restarting.cpp decides whether tokens are speech that was missed, or the
// output of a predictor that has gone astray. A *probe* is a short greedy search from a fresh
// predictor, which checks the main search. The thresholds were tuned on Parakeet.
#pragma once

#include <optional>

#include "decode/networks/joiner.hpp"

namespace transduct::detail::decode::restarts {

/// The first frame that a token does not cover. A token covers at least its own.
inline int64_t frame_after(const Emission& emission) {
  return emission.frame + std::max(emission.duration, 1);
}

/// The tokens that are emitted before a frame.
inline std::span<const Emission> tokens_before(int64_t frame, std::span<const Emission> tokens) {
  return {tokens.begin(), std::ranges::lower_bound(tokens, frame, {}, &Emission::frame)};
}

/// Whether a cell that a fresh predictor has scored clearly begins speech: its best label has a
/// probability above one half, or is ten times as likely as blank. The words that a model makes up
/// in noise begin with neither.
inline bool begins_speech(const Scores& scores) {
  const double label = scores.best_label().score;
  return label > std::log(0.5) || label > scores.best_blank.score + std::log(10.0);
}

/// Whether, if each token is right with its confidence as the probability, the right tokens are
/// expected to outnumber the wrong ones by more than one.
inline bool has_several_right(std::span<const Emission> tokens) {
  double margin = 0;
  for (const Emission& emission : tokens) margin += 2.0 * emission.confidence - 1;
  return margin > 1;
}

/// A *burst* is `burst_tokens` tokens of low mean confidence within `burst_frames` frames: the mark
/// of a predictor that repeats itself. With Parakeet that is five times the pace of speech.
inline constexpr int64_t burst_tokens = 16, burst_frames = 8;

/// If a hypothesis ends in a burst, returns the burst's first frame. The hypothesis's tokens are
/// those of `settled`, which can no longer change, followed by those of `rest`.
inline std::optional<int64_t> final_burst(std::span<const Emission> settled,
                                          std::span<const Emission> rest) {
  constexpr double sure = 0.75;  // A mean confidence. That of speech is about 0.95.
  if (std::ssize(settled) + std::ssize(rest) < burst_tokens) return std::nullopt;
  const auto from_end = [&](std::size_t i) -> const Emission& {
    return i < rest.size() ? rest[rest.size() - 1 - i]
                           : settled[settled.size() + rest.size() - 1 - i];
  };
  const int64_t first = from_end(burst_tokens - 1).frame;
  if (from_end(0).frame - first >= burst_frames) return std::nullopt;
  double total = 0;
  for (std::size_t i = 0; i < burst_tokens; ++i) total += from_end(i).confidence;
  return total < sure * burst_tokens ? std::optional(first) : std::nullopt;
}

/// The frames [first, end), in which a hypothesis has no token. `followed_by` is `unknown` if the
/// main search has only got as far as `end`, so the gap may go on.
struct Gap {
  enum class End : std::uint8_t { token, last_frame, unknown };

  int64_t first, end;
  End followed_by;
};

enum class Finding : std::uint8_t { nothing, speech, undecided };

/// How many frames apart two searches may emit the same word. Here and in `judge`, `wait` is the
/// option `restart_after`, in frames.
inline int64_t slack(int64_t wait) { return divide_up(wait, 6); }

/// Decides whether the tokens that a probe has `heard` in a gap are speech that the main search
/// missed. The first of them has passed `begins_speech`. `undecided` means that more frames must be
/// seen first.
inline Finding judge(std::span<const Emission> heard, Gap gap, int64_t wait) {
  const Emission first = heard.front();
  const int64_t before = first.frame - gap.first, after = gap.end - first.frame;
  const bool has_next = gap.followed_by == Gap::End::token;
  if (has_next && frame_after(heard.back()) > gap.end) {
    heard = heard.first(heard.size() - 1);  // That token belongs to the next word.
    if (heard.empty()) return Finding::nothing;
  }
  const bool is_clear = has_several_right(heard);
  // Near the open end of a gap, the main search may be about to emit the same words.
  if (gap.followed_by == Gap::End::unknown && (is_clear ? 2 * after : after) < wait) {
    return Finding::undecided;
  }
  // Tokens that fail `has_several_right` may be a piece of the word before or after the gap. They
  // count as speech if they look like a word of their own (several tokens or a very confident one,
  // later than the gap's first frame), or stand well apart from both.
  const bool is_word = before > 0 && (heard.size() > 1 || first.confidence > 0.9F);
  const bool stands_apart = (has_next ? std::min(before, after) : before) >= 2 * slack(wait);
  return is_clear || is_word || stands_apart ? Finding::speech : Finding::nothing;
}

}  // namespace transduct::detail::decode::restarts
