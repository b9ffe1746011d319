#include "decode/align/band_search.hpp"

namespace transduct::detail::decode {

BandSearch::BandSearch(Band& band, BandScorer& scorer, const std::vector<bool>& in_loop,
                       int64_t cell_cost)
    : band_(band), scorer_(scorer) {
  // Operations that any recording may take: a few seconds.
  constexpr int64_t free_work = int64_t{1} << 38;
  constexpr int64_t exact_cells_per_step = 3;  // For each frame and each token.
  constexpr int64_t most_loop_cells = 1 << 15;
  cells_left_ =
      free_work / cell_cost + exact_cells_per_step * (int64_t{band.frames} + band.tokens());
  loop_cells_left_ = most_loop_cells;
  for (int32_t first = 0; first <= band.tokens(); first += block_columns) {
    const int32_t end = std::min(first + block_columns, band.tokens() + 1);
    const auto tokens_end = in_loop.begin() + std::min(end, band.tokens());
    blocks_.push_back(
        {first, end, std::find(in_loop.begin() + first, tokens_end, false) == tokens_end});
  }
}

std::vector<PathStep> BandSearch::best_path(std::span<const FrameRange> columns) {
  band_.grow(columns);
  for (const Block& block : blocks_) {
    if (!block.is_closed) scorer_.bound(band_, block.first, block.end);
  }
  return search();
}

std::vector<PathStep> BandSearch::without_skips(std::vector<PathStep> path) {
  constexpr int32_t slack = 3;  // The frames by which tokens may still move into a skipped stretch.
  if (band_.lulls.empty()) return path;
  // Confine the tokens on each side of a skip to that side, make the skipped cells exact, and
  // search again with no skips allowed.
  const int32_t tokens = band_.tokens();
  std::vector<FrameRange> kept(tokens + 1, FrameRange{0, band_.frames - 1});
  std::vector<BandCell> crossed;
  for (const PathStep& step : path) {
    if (!step.is_skip) continue;
    const auto [first, u] = step.cell;
    const int32_t end = first + step.duration;
    if (u > 0) kept[u - 1].last = std::min(kept[u - 1].last, first + slack);
    if (u < tokens) kept[u + 1].first = end - slack;
    for (int32_t t = first; t < end; ++t) {
      if (band_.state({t, u}) != CellState::exact) crossed.push_back({t, u});
    }
  }
  make_rising(kept);
  for (int32_t u = 0; u <= tokens; ++u) band_.columns[u].keep_only(kept[u]);
  scorer_.make_exact(band_, crossed);
  band_.lulls.clear();
  return search();
}

bool BandSearch::may_widen(const PathStep& step) const {
  const Block& block = blocks_[step.cell.column / block_columns];
  return !block.is_closed && !(block.is_in_loop && is_unlikely(step));
}

bool BandSearch::is_unlikely(const PathStep& step) const {
  constexpr double least_probability = 0.1;
  return *band_.scores(step.cell) < std::log(least_probability);
}

std::vector<PathStep> BandSearch::search() {
  constexpr int32_t last_round = 48;
  // The loop ends, because the last round closes every block, and then no bounded cell is left.
  for (int32_t round = 0;; ++round) {
    std::vector<PathStep> path = find_best_path(band_);
    std::vector<Crossing> crossings = bounded_crossings(path);
    if (crossings.empty()) return path;
    refine(std::move(crossings), round >= last_round);
  }
}

std::vector<BandSearch::Crossing> BandSearch::bounded_crossings(std::span<const PathStep> path) {
  std::vector<Crossing> crossings;
  for (const PathStep& step : path) {
    Block* block = &blocks_[step.cell.column / block_columns];
    if (crossings.empty() || crossings.back().block != block) crossings.push_back({block, 0, {}});
    ++crossings.back().steps;
    if (step.by_label) {
      ++crossings.back().labels;
      if (is_unlikely(step)) ++crossings.back().unlikely_labels;
    }
    if (band_.state(step.cell) == CellState::bounded) crossings.back().bounded.push_back(step.cell);
  }
  std::erase_if(crossings, [](const Crossing& crossing) { return crossing.bounded.empty(); });
  return crossings;
}

void BandSearch::refine(std::vector<Crossing> crossings, bool is_last_round) {
  constexpr int32_t most_doublings = 24;
  std::vector<BandCell> cells;
  const auto spend = [&](const Crossing& crossing, std::span<const BandCell> more) {
    cells.insert(cells.end(), more.begin(), more.end());
    cells_left_ -= std::ssize(more);
    if (crossing.is_unsaid_loop()) loop_cells_left_ -= std::ssize(more);
  };
  for (const Crossing& crossing : crossings) spend(crossing, crossing.bounded);
  scorer_.make_exact(band_, cells);
  if (is_last_round) {
    for (Block& block : blocks_) close(block);
    return;
  }

  // The blocks that have had the fewest rounds go first, so that a wrong stretch of the transcript
  // does not use up the budget of the others.
  std::ranges::stable_sort(crossings, {},
                           [](const Crossing& crossing) { return crossing.block->rounds; });
  score_from_start(band_);
  cells.clear();
  for (const Crossing& crossing : crossings) {
    Block& block = *crossing.block;
    // A block first gets one rival for every four steps. `most_doublings` prevents an overflow.
    const int64_t wanted = (crossing.steps << std::min(block.rounds, most_doublings)) / 4;
    const std::vector<BandCell> rivals = closest_rivals(block, wanted);
    ++block.rounds;
    const int64_t count = std::ssize(rivals);
    if (count > cells_left_ || (crossing.is_unsaid_loop() && count > loop_cells_left_)) {
      close(block);
    } else {
      spend(crossing, rivals);
    }
  }
  scorer_.make_exact(band_, cells);
}

/// Returns `count` of a block's bounded cells: those whose best paths from start to end score
/// highest.
std::vector<BandCell> BandSearch::closest_rivals(const Block& block, int64_t count) const {
  std::vector<std::pair<double, BandCell>> ranked;
  for (int32_t u = block.first; u < block.end; ++u) {
    const Column& column = band_.columns[u];
    for (int32_t i = 0; i < column.frames.size(); ++i) {
      const double through = column.from_start[i] + column.to_end[i];
      if (column.states[i] == CellState::bounded && through > -infinity) {
        ranked.push_back({through, {column.frames.first + i, u}});
      }
    }
  }
  const auto end = ranked.begin() + std::min(count, std::ssize(ranked));
  std::nth_element(ranked.begin(), end, ranked.end(),
                   [](const auto& a, const auto& b) { return a.first > b.first; });
  std::vector<BandCell> cells;
  for (auto rival = ranked.begin(); rival != end; ++rival) cells.push_back(rival->second);
  return cells;
}

void BandSearch::close(Block& block) {
  block.is_closed = true;
  for (int32_t u = block.first; u < block.end; ++u) {
    std::ranges::replace(band_.columns[u].states, CellState::bounded, CellState::absent);
  }
}

}  // namespace transduct::detail::decode
