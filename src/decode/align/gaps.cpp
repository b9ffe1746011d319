#include "decode/align/gaps.hpp"

namespace transduct::detail::decode {

bool AnchorGap::is_mismatch() const {
  constexpr int64_t few_words = 8, sentence = 32;  // In tokens.
  return std::ranges::count_if(heard, is_sure) - written >= few_words ||
         written - std::ssize(heard) >= few_words ||
         std::max(written, std::ssize(heard)) >= sentence;
}

std::vector<AnchorGap> gaps_between(std::span<const Emission> heard,
                                    std::span<const Anchor> anchors, int32_t frames,
                                    int32_t tokens) {
  std::vector<AnchorGap> gaps;
  Anchor before{-1, -1};
  const auto end_gap = [&](Anchor next, int64_t frame) {
    gaps.push_back(
        {.heard = heard.subspan(before.heard + 1, next.heard - before.heard - 1),
         .frames = {gaps.empty() ? 0 : gaps.back().frames.last, static_cast<int32_t>(frame)},
         .first_position = before.position + 1,
         .written = next.position - before.position - 1});
    before = next;
  };
  for (const Anchor anchor : anchors) end_gap(anchor, heard[anchor.heard].frame);
  end_gap({static_cast<int32_t>(heard.size()), tokens}, frames - 1);
  return gaps;
}

std::vector<FrameRange> lulls_among(std::span<const AnchorGap> gaps) {
  constexpr int32_t shortest_lull = 32;  // In frames: longer than a pause between sentences.
  constexpr double slowest_pace = 2;     // As a multiple of the usual frames for a token.
  // The usual pace comes from the short gaps between anchors that are adjacent in the transcript.
  double frames = 0, tokens = 0;
  for (const AnchorGap& gap : gaps) {
    if (gap.written > 0 || gap.frames.size() > shortest_lull) continue;
    frames += gap.frames.size() - 1;
    ++tokens;
  }
  std::vector<FrameRange> lulls;
  if (gaps.size() == 1 || tokens == 0) return lulls;
  for (const AnchorGap& gap : gaps) {
    const double spoken = slowest_pace * frames / tokens * static_cast<double>(gap.written);
    if (gap.frames.size() > spoken + shortest_lull) lulls.push_back(gap.frames);
  }
  return lulls;
}

EvenPace::EvenPace(const AnchorGap& gap) : written_(gap.written), marks_{gap.frames.first} {
  constexpr int64_t most_written_per_heard = 8;
  if (std::ranges::count_if(gap.heard, is_sure) * most_written_per_heard >= gap.written) {
    for (const Emission& emission : gap.heard) {
      if (is_sure(emission)) marks_.push_back(emission.frame);
    }
  }
  marks_.push_back(gap.frames.last);
}

int32_t EvenPace::frame_of(int64_t k) const {
  const int64_t steps = written_ + 1;
  const int64_t scaled = std::clamp<int64_t>(k + 1, 0, steps) * (std::ssize(marks_) - 1);
  const int64_t mark = scaled / steps, rest = scaled % steps;
  const int64_t beyond = rest == 0 ? 0 : (marks_[mark + 1] - marks_[mark]) * rest / steps;
  return static_cast<int32_t>(marks_[mark] + beyond);
}

}  // namespace transduct::detail::decode
