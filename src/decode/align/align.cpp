// Forced alignment of a recording of any length. The whole lattice of frames and tokens would be
// too large, so the recording is first decoded roughly, the heard tokens are matched to the
// transcript, and the best path is searched for in a band of cells round the matches.
// docs/alignment.md has the method.
#include "decode/align/band_search.hpp"
#include "decode/align/loops.hpp"
#include "decode/align/rough_decoding.hpp"
#include "decode/align/windows.hpp"
#include "runtime/errors/fail.hpp"
#include "runtime/observation.hpp"

namespace transduct {
namespace detail::decode {
namespace {

/// Throws unless all tokens are labels, and the frames are enough to emit them.
std::vector<int32_t> checked_transcript(std::span<const int64_t> tokens, const ArcRules& rules,
                                        int64_t frames) {
  const int64_t count = std::ssize(tokens);
  require(count <= max_aligned_tokens, "there are ", count, " tokens; the limit is ",
          max_aligned_tokens);
  std::vector<int32_t> transcript;
  for (int64_t u = 0; u < count; ++u) {
    require(tokens[u] >= 0 && tokens[u] < rules.tokens, "tokens[", u, "] is ", tokens[u],
            ", but there are ", rules.tokens, " tokens");
    require(rules.is_label(tokens[u]), "tokens[", u, "] is ", tokens[u],
            ", which is a blank; leave out blanks and padding");
    transcript.push_back(static_cast<int32_t>(tokens[u]));
  }
  // The frames of the blank that must end the path, unless a label may end it.
  const int64_t closing_blank = rules.may_land(0, /*by_label=*/true) ? 0 : rules.shortest_blank;
  const int64_t needed = count * rules.shortest_label + closing_blank;
  require(count == 0 || frames >= needed, "encoder_out has ", frames, " frames, but ", count,
          " tokens need at least ", needed, " with this model");
  return transcript;
}

/// Returns the best path in the band, or an empty one if there is none. Where that path emits a
/// token at the edge of its window, a better one may lie outside, so the window is widened and the
/// search is repeated. A window is not widened where the search has stopped refining its scores, or
/// in a loop of the transcript that was not said.
std::vector<PathStep> search_band(BandSearch& search, Windows& windows) {
  constexpr int32_t most_widenings = 6;
  std::vector<PathStep> path = search.best_path(windows.columns());
  for (int32_t widening = 0; widening < most_widenings; ++widening) {
    std::vector<int32_t> at_edge;
    for (const PathStep& step : path) {
      const auto [frame, u] = step.cell;
      if (step.by_label && search.may_widen(step) && windows.is_at_edge(u, frame))
        at_edge.push_back(u);
    }
    if (!windows.widen(at_edge)) break;
    path = search.best_path(windows.columns());
  }
  return search.without_skips(std::move(path));
}

Hypothesis hypothesis_of(std::span<const PathStep> path, const Band& band,
                         std::span<const int32_t> transcript) {
  Hypothesis found{.final_tokens = std::ssize(transcript)};
  for (const PathStep& step : path) {
    found.score += step.score;
    if (!step.by_label) continue;
    found.emissions.push_back({.frame = step.cell.frame,
                               .token = transcript[step.cell.column],
                               .duration = step.duration,
                               .confidence = std::exp(std::min(*band.scores(step.cell), 0.0F))});
  }
  return found;
}

/// The floating-point operations that one cell takes over the whole vocabulary: for each token, a
/// row of the output layer and an exponential.
int64_t exact_cell_cost(const Joiner& joiner) {
  constexpr int64_t exponential = 32;
  return joiner.rules().tokens * (2 * joiner.hidden() + exponential);
}

}  // namespace
}  // namespace detail::decode

Hypothesis Decoder::align(const HostTensor& encoder_out, std::span<const std::int64_t> tokens,
                          const Observer& observer) const {
  using namespace detail;
  using namespace detail::decode;
  const Observation observation(observer);
  const Joiner& joiner = model_->joiner;
  const Operand tensor = checked_operand(encoder_out, "encoder_out", {any_extent, joiner.hidden()});
  const auto length = static_cast<int32_t>(encoder_out.layout.shape[0]);
  const std::vector<int32_t> transcript = checked_transcript(tokens, joiner.rules(), length);
  if (length == 0) return {};
  Frames frames(joiner.hidden());
  frames.borrow(tensor, 0, length, "encoder_out");

  std::vector<Emission> heard;
  std::vector<Anchor> anchors;
  in_stage("transduct::decode", [&] { heard = decode_roughly(*model_, tensor, length); });
  in_stage("transduct::match",
           [&] { anchors = find_anchors(heard, transcript, joiner.rules().tokens); });
  BandScorer scorer = [&] {
    const Stage stage("transduct::predict");
    return BandScorer(*model_, frames, transcript, heard);
  }();

  const Stage stage("transduct::search_band");
  Band band(joiner.rules(), length, static_cast<int32_t>(transcript.size()));
  const std::vector<AnchorGap> gaps = gaps_between(heard, anchors, length, band.tokens());
  // A lull is a gap that lasts far longer than its tokens take to say. The search may skip frames
  // there, so that a long pause does not move words. A skipped stretch is later crossed by blanks,
  // which only a blank of one frame can always do.
  if (joiner.rules().shortest_blank == 1) band.allow_skips(lulls_among(gaps));
  const std::vector<bool> in_loop = tokens_in_loops(transcript);
  Windows windows(heard, anchors, gaps, in_loop, joiner.rules());
  BandSearch search(band, scorer, in_loop, exact_cell_cost(joiner));
  const std::vector<PathStep> path = search_band(search, windows);
  require(!path.empty(), "no path emits the ", band.tokens(), " tokens in the ", length,
          " frames: the model rules a token out, or its durations can't add up to that length");
  return hypothesis_of(path, band, transcript);
}

}  // namespace transduct
