#include "decode/align/windows.hpp"

namespace transduct::detail::decode {
namespace {

/// A lattice of up to this many cells is searched whole, as far as the pinned anchors allow.
constexpr int64_t whole_lattice_cells = int64_t{1} << 20;
/// In a larger lattice, the first band aims at that many cells, plus this many for each frame and
/// each token.
constexpr int64_t cells_per_step = 32;
/// In frames: a window's least room before any widening, and how far a pinned token may move.
constexpr int32_t first_room = 16, pin_slack = 3;

}  // namespace

Windows::Windows(std::span<const Emission> heard, std::span<const Anchor> anchors,
                 std::span<const AnchorGap> gaps, const std::vector<bool>& in_loop,
                 const ArcRules& rules)
    : frames_(gaps.back().frames.last + 1),
      tokens_(static_cast<int32_t>(gaps.back().first_position + gaps.back().written)),
      reach_(rules.reach),
      cores_(tokens_),
      windows_(tokens_) {
  const bool is_small = int64_t{frames_} * (tokens_ + 1) <= whole_lattice_cells;
  widest_room_ = is_small ? frames_ : std::max(first_room, 2 * reach_);
  room_.assign(tokens_, widest_room_);
  pin(heard, anchors, gaps, std::max(pin_slack, rules.shortest_blank));
  const int64_t wanted = whole_lattice_cells + cells_per_step * (int64_t{frames_} + tokens_);
  // Narrow the cores in the gaps until the band is small enough, or they are as narrow as can be.
  for (int64_t breadth = std::max(std::min(frames_, tokens_), 1); breadth > 0; breadth /= 2) {
    place(gaps, in_loop, breadth);
    update();
    if (cells() <= wanted) break;
  }
  most_cells_ = 2 * std::max(wanted, cells());
}

/// Sets `cores_`. An anchored token's core is its anchor's frame. `EvenPace` spreads a gap's tokens
/// over those that were heard there, or else over its frames, and each token's core covers the
/// frames of the tokens within some distance of it. The distance is such that the gap takes about
/// `breadth` cells for each of its frames and tokens, so a small gap is covered whole. A token in a
/// loop gets only its own frame. `update` still lets it go wherever the tokens round the loop may,
/// so the loop takes no freedom from them.
void Windows::place(std::span<const AnchorGap> gaps, const std::vector<bool>& in_loop,
                    int64_t breadth) {
  for (const AnchorGap& gap : gaps) {
    const EvenPace pace(gap);
    const int64_t span = gap.frames.size(), spread = breadth * (span + gap.written) / span;
    for (int64_t k = 0; k < gap.written; ++k) {
      const int64_t u = gap.first_position + k, distance = in_loop[u] ? 0 : spread;
      cores_[u] = {pace.frame_of(k - distance), pace.frame_of(k + distance)};
    }
    const int64_t anchored = gap.first_position + gap.written;
    if (anchored < tokens_) cores_[anchored] = {gap.frames.last, gap.frames.last};
  }
}

void Windows::pin(std::span<const Emission> heard, std::span<const Anchor> anchors,
                  std::span<const AnchorGap> gaps, int32_t slack) {
  constexpr int64_t most_tried = 4;
  const int64_t count = std::ssize(anchors);
  limits_.assign(tokens_, {0, frames_ - 1});
  const auto pin_first_sure = [&](int64_t from, int64_t step) {
    for (int64_t i = from; i >= 0 && i < count && std::abs(i - from) < most_tried; i += step) {
      const Emission& emission = heard[anchors[i].heard];
      if (!is_sure(emission)) continue;
      const auto frame = static_cast<int32_t>(emission.frame);
      limits_[anchors[i].position] = {std::max(frame - slack, 0),
                                      std::min(frame + slack, frames_ - 1)};
      return;
    }
  };
  for (int64_t i = 0; i <= count; ++i) {
    if (gaps[i].is_mismatch()) {
      pin_first_sure(i - 1, -1);
      pin_first_sure(i, 1);
    }
  }
  make_rising(limits_);
}

void Windows::update() {
  // A token may go as far as the cores of so many neighbours. A full stop can then stand at either
  // end of a long pause.
  constexpr int32_t neighbours = 2;
  int32_t first = frames_, last = 0;
  for (int32_t u = tokens_ - 1; u >= 0; --u) {
    first = std::min(first, (u < neighbours ? 0 : cores_[u - neighbours].first) - room_[u]);
    windows_[u].first = std::max(first, limits_[u].first);
  }
  for (int32_t u = 0; u < tokens_; ++u) {
    const int32_t core = u + neighbours < tokens_ ? cores_[u + neighbours].last : frames_;
    last = std::max(last, core + room_[u]);
    windows_[u].last = std::min(last, limits_[u].last);
  }
}

std::vector<FrameRange> Windows::columns() const {
  std::vector<FrameRange> found(tokens_ + 1, FrameRange{0, frames_ - 1});
  for (int32_t u = 0; u < tokens_; ++u) {
    found[u].last = windows_[u].last;
    found[u + 1].first = windows_[u].first;
  }
  return found;
}

int64_t Windows::cells() const {
  int64_t count = 0;
  for (const FrameRange column : columns()) count += column.size();
  return count;
}

bool Windows::is_at_edge(int32_t token, int64_t frame) const {
  const FrameRange window = windows_[token], limit = limits_[token];
  return (window.first > limit.first && frame < window.first + reach_) ||
         (window.last < limit.last && frame > window.last - reach_);
}

bool Windows::widen(std::span<const int32_t> tokens) {
  if (tokens.empty()) return false;
  const std::vector<int32_t> before = room_;
  widest_room_ *= 2;
  int32_t u = 0;
  // A token that moves pushes those in its way, and there is at most about one to a frame. So as
  // many neighbours as the room has frames are widened too.
  for (const int32_t token : tokens) {
    u = std::max(u, token - widest_room_);
    for (; u <= token + widest_room_ && u < tokens_; ++u) room_[u] = widest_room_;
  }
  update();
  if (cells() <= most_cells_) return true;
  room_ = before;
  widest_room_ /= 2;
  update();
  return false;
}

}  // namespace transduct::detail::decode
