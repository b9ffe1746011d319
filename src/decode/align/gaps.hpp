// The stretches of the recording and of the transcript that lie between anchors.
#pragma once

#include "decode/align/anchors.hpp"

namespace transduct::detail::decode {

/// The frames from `first` to `last`, both included.
struct FrameRange {
  int32_t first, last;

  int32_t size() const { return last - first + 1; }
  bool holds(int64_t frame) const { return frame >= first && frame <= last; }
};

/// Narrows the ranges of consecutive tokens or columns until neither `first` nor `last` ever falls
/// from one to the next. A path can't go back in time, so no path is lost.
inline void make_rising(std::span<FrameRange> windows) {
  for (int64_t i = 1; i < std::ssize(windows); ++i) {
    windows[i].first = std::max(windows[i].first, windows[i - 1].first);
  }
  for (int64_t i = std::ssize(windows) - 2; i >= 0; --i) {
    windows[i].last = std::min(windows[i].last, windows[i + 1].last);
  }
}

/// Whether the rough decoding was confident of a token.
inline bool is_sure(const Emission& emission) { return emission.confidence >= 0.5F; }

/// The heard tokens, the frames and the transcript's tokens that lie between two consecutive
/// anchors. The recording's two ends count as anchors. Where all tokens match, a gap has none.
struct AnchorGap {
  std::span<const Emission> heard;
  FrameRange frames;                // From the first anchor's frame to the second's.
  int64_t first_position, written;  // The transcript's tokens in the gap: the first, and how many.

  /// Whether the transcript and the speech differ here by several words or more, or have no match
  /// for a sentence's length.
  bool is_mismatch() const;
};

/// Returns one gap more than there are anchors: gap i ends at anchor i. The gaps point into
/// `heard`.
std::vector<AnchorGap> gaps_between(std::span<const Emission> heard,
                                    std::span<const Anchor> anchors, int32_t frames,
                                    int32_t tokens);

/// A *lull* is a gap that lasts far longer than its transcript's tokens would take to say. It holds
/// silence, music, or speech that the transcript lacks. Returns the lulls' frames, or none if there
/// are no anchors to measure the pace by.
std::vector<FrameRange> lulls_among(std::span<const AnchorGap> gaps);

/// Guesses a frame for each of the transcript's tokens in a gap. They are spread evenly over the
/// tokens that were heard there or, if too few were, over the gap's frames.
class EvenPace {
 public:
  explicit EvenPace(const AnchorGap& gap);
  /// The frame of the gap's k-th token. A k outside the gap gives the gap's first or last frame.
  int32_t frame_of(int64_t k) const;

 private:
  int64_t written_;
  std::vector<int64_t> marks_;  // Rising frames, with equally many tokens from each to the next.
};

}  // namespace transduct::detail::decode
