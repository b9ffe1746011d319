// A token's *window* is the range of frames at which it may be emitted. The windows of all the
// transcript's tokens give the band its shape.
#pragma once

#include "decode/align/gaps.hpp"

namespace transduct::detail::decode {

/// A token's window lies round the frame of its anchor or, if it has no anchor, between those of
/// its neighbours. That is its *core*. The window also covers the cores of two tokens on each side,
/// and some frames of *room* beyond them. Neither end of the windows ever falls from one token to
/// the next.
///
/// Where the transcript and the speech differ for long, the likeliest path would drag the nearby
/// words out of place. So the anchors on both sides of such a stretch are *pinned*: their tokens
/// stay within a few frames, however much the windows are widened.
class Windows {
 public:
  /// `in_loop` marks the tokens in runaway repetitions (loops.hpp). Their cores are one frame wide.
  Windows(std::span<const Emission> heard, std::span<const Anchor> anchors,
          std::span<const AnchorGap> gaps, const std::vector<bool>& in_loop, const ArcRules& rules);

  /// The frames of each of the lattice's columns, of which there is one more than tokens.
  std::vector<FrameRange> columns() const;
  /// Whether a token at this frame is at an edge of its window that widening would move.
  bool is_at_edge(int32_t token, int64_t frame) const;
  /// Widens the windows of these tokens, which are in order, and of their neighbours, to twice the
  /// greatest room so far. Returns false, and changes nothing, if there are no tokens or the band
  /// would grow too large.
  bool widen(std::span<const int32_t> tokens);

 private:
  /// Sets `cores_`. Each gap takes about `breadth` cells for each of its frames and tokens.
  void place(std::span<const AnchorGap> gaps, const std::vector<bool>& in_loop, int64_t breadth);
  /// Sets `limits_`, by pinning the nearest confident anchor on each side of every mismatch, if one
  /// of the nearest few is confident.
  void pin(std::span<const Emission> heard, std::span<const Anchor> anchors,
           std::span<const AnchorGap> gaps, int32_t slack);
  /// Makes `windows_` from the cores, their room and the limits.
  void update();
  int64_t cells() const;

  int32_t frames_, tokens_;
  int32_t reach_;  // A token within this many frames of its window's end is at the edge.
  int32_t widest_room_;
  int64_t most_cells_;              // `widen` does not let the band grow past this.
  std::vector<FrameRange> cores_;   // For each token: the frames where the anchors put it.
  std::vector<int32_t> room_;       // For each token: the frames added at both ends of its window.
  std::vector<FrameRange> limits_;  // For each token: the frames that the pinned anchors allow.
  std::vector<FrameRange> windows_;
};

}  // namespace transduct::detail::decode
