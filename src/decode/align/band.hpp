// The *band* is the part of the lattice that alignment keeps. Column u of the lattice has the cells
// that follow the transcript's first u tokens, and the band holds one range of frames of each
// column.
#pragma once

#include "decode/align/gaps.hpp"

namespace transduct::detail::decode {

enum class CellState : std::int8_t {
  absent,   // Not scored, or ruled out. No path may visit the cell.
  bounded,  // Scored with a softmax over a few tokens, so its scores are at least the true ones.
  exact,    // Scored over the whole vocabulary.
};

struct BandCell {
  int32_t frame, column;
};

/// One column of the band. Entry i of each vector belongs to frame `frames.first + i`.
struct Column {
  FrameRange frames{0, -1};  // Empty until the band first grows.
  std::vector<CellState> states{};
  /// `Band::width()` floats for each cell: the log-probability of the transcript's next token (0 in
  /// the last column), and then the scores of `CellArcs`, blanks first.
  std::vector<float> scores{};
  /// For each cell, the score of the best path from the lattice's start to the cell, and of the
  /// best from the cell to the end.
  std::vector<double> from_start{}, to_end{};

  CellState state(int64_t frame) const {
    return frames.holds(frame) ? states[frame - frames.first] : CellState::absent;
  }

  /// Makes the cells outside `kept` absent.
  void keep_only(FrameRange kept) {
    for (int32_t t = frames.first; t <= frames.last; ++t) {
      if (!kept.holds(t)) states[t - frames.first] = CellState::absent;
    }
  }
};

struct Band {
  Band(const ArcRules& arc_rules, int32_t frame_count, int32_t tokens)
      : rules(arc_rules), frames(frame_count), columns(tokens + 1) {}

  int32_t tokens() const { return static_cast<int32_t>(columns.size()) - 1; }
  int64_t width() const { return 1 + std::ssize(rules.blank_arcs) + std::ssize(rules.label_arcs); }

  CellState state(BandCell cell) const { return columns[cell.column].state(cell.frame); }
  const float* scores(BandCell cell) const {
    const Column& column = columns[cell.column];
    return &column.scores[(cell.frame - column.frames.first) * width()];
  }

  /// Widens each column to its range in `wider`, which must contain its present one. The new cells
  /// are absent.
  void grow(std::span<const FrameRange> wider) {
    for (std::size_t u = 0; u < columns.size(); ++u) {
      Column& column = columns[u];
      const int64_t size = wider[u].size();
      const int64_t added_before = column.states.empty() ? 0 : column.frames.first - wider[u].first;
      column.frames = wider[u];
      column.states.insert(column.states.begin(), added_before, CellState::absent);
      column.scores.insert(column.scores.begin(), added_before * width(), 0);
      column.states.resize(size, CellState::absent);
      column.scores.resize(size * width());
      column.from_start.resize(size);
      column.to_end.resize(size);
    }
  }

  /// Lets paths skip frames within these lulls.
  void allow_skips(std::span<const FrameRange> found) {
    if (!found.empty()) lulls.assign(frames, no_lull);
    for (const FrameRange lull : found)
      std::fill_n(lulls.begin() + lull.first, lull.size() - 1, lull);
  }
  /// The lull (see gaps.hpp) that holds both this frame and the next, or `no_lull`.
  FrameRange lull_at(int32_t frame) const { return lulls.empty() ? no_lull : lulls[frame]; }
  static constexpr FrameRange no_lull{0, -1};

  const ArcRules& rules;
  int32_t frames;
  std::vector<Column> columns;
  /// `lull_at` of each frame. It is empty while paths may not skip: see best_path.hpp.
  std::vector<FrameRange> lulls{};
};

}  // namespace transduct::detail::decode
