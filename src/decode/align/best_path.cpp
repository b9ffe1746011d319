#include "decode/align/best_path.hpp"

#include "runtime/observation.hpp"

namespace transduct::detail::decode {
namespace {

/// What the search charges for a label that takes no frame where the model has no such arc. It
/// outweighs any real score, and leaves a double enough digits for those.
constexpr double crowding_penalty = 1e4;
/// The cost of a skip, in nats. It is less than a token costs where it was not said, and more than
/// a token gains by leaving its word for a likelier place.
constexpr double skip_cost = 8;

/// The arcs of a band, as the search sees them.
class BandArcs {
 public:
  explicit BandArcs(const Band& band) : band_(band), may_crowd_(band.rules.shortest_label > 0) {}

  /// Calls `visit(step, penalty)` for each arc that leaves a cell, which must not be absent. The
  /// penalty steers the search, but is no part of the path's score.
  template <class Visit>
  [[gnu::always_inline]] void for_each(BandCell cell, const Visit& visit) const {
    const float* scores = band_.scores(cell);
    const double token = *scores;
    // In a lull each blank pays its share of `skip_cost`. Otherwise a column in which blanks are
    // nearly free would beat the others, which must skip.
    const FrameRange lull = band_.lull_at(cell.frame);
    const double skip_share = lull.size() > 0 ? skip_cost / lull.size() : 0;
    for (const ArcKind arc : band_.rules.blank_arcs) {
      ++scores;
      visit(PathStep{cell, false, arc.duration, *scores}, skip_share * arc.duration);
    }
    if (cell.column == band_.tokens()) return;
    for (const ArcKind arc : band_.rules.label_arcs) {
      ++scores;
      visit(PathStep{cell, true, arc.duration, token + *scores}, 0.0);
    }
    if (may_crowd_) visit(PathStep{cell, true, 0, token}, crowding_penalty);
  }

  static BandCell target(const PathStep& step) {
    return {step.cell.frame + step.duration, step.cell.column + (step.by_label ? 1 : 0)};
  }

  bool ends_path(const PathStep& step) const {
    const BandCell end = target(step);
    return end.frame == band_.frames && end.column == band_.tokens() &&
           band_.rules.may_land(0, step.by_label);
  }

  /// The score of the best path from a cell to the end.
  double best_score_from(BandCell cell) const {
    double best = -infinity;
    for_each(cell, [&](const PathStep& step, double penalty) {
      best = std::max(best, step.score - penalty + onward(step));
    });
    return best;
  }

  /// The best arc out of a cell, or the first of several that tie, and the score of the best path
  /// that starts with it.
  std::pair<PathStep, double> best_from(BandCell cell) const {
    std::pair<PathStep, double> best{{}, -infinity};
    for_each(cell, [&](const PathStep& step, double penalty) {
      const double total = step.score - penalty + onward(step);
      if (total > best.second) best = {step, total};
    });
    return best;
  }

  /// The first step of the best path from a cell, once `to_end` is filled. If no arc reaches the
  /// cell's `to_end`, the step is a skip.
  PathStep step_from(BandCell cell) const {
    constexpr double rounding = 1e-4;  // The compiler need not repeat a sum bit for bit.
    const Column& column = band_.columns[cell.column];
    const auto here = column.to_end.begin() + (cell.frame - column.frames.first);
    const auto [step, score] = best_from(cell);
    const int32_t farthest =
        std::min(band_.lull_at(cell.frame).last, column.frames.last) - cell.frame;
    if (farthest <= 0 || score >= *here - rounding) return step;
    const auto landing = std::max_element(here + 1, here + 1 + farthest);
    return {cell, false, static_cast<int32_t>(landing - here), -skip_cost, true};
  }

 private:
  /// The score of the best path from where a step lands. It is -inf outside the band.
  double onward(const PathStep& step) const {
    const BandCell next = target(step);
    const Column& column = band_.columns[next.column];
    if (column.frames.holds(next.frame)) return column.to_end[next.frame - column.frames.first];
    return ends_path(step) ? 0 : -infinity;
  }

  const Band& band_;
  bool may_crowd_;
};

}  // namespace

std::vector<PathStep> find_best_path(Band& band) {
  const BandArcs arcs(band);
  for (int32_t u = band.tokens(); u >= 0; --u) {
    stop_if_cancelled();
    Column& column = band.columns[u];
    double later = -infinity;  // The best `to_end` to which a path may skip.
    for (int32_t t = column.frames.last; t >= column.frames.first; --t) {
      const int32_t i = t - column.frames.first, limit = band.lull_at(t).last;
      // A skip stays within one lull. `limit` is its last frame, or -1 outside the lulls.
      if (limit <= t + 1) later = -infinity;
      if (limit > t && t < column.frames.last) later = std::max(later, column.to_end[i + 1]);
      column.to_end[i] = column.states[i] == CellState::absent
                             ? -infinity
                             : std::max(arcs.best_score_from({t, u}), later - skip_cost);
    }
  }
  if (band.columns[0].to_end[0] == -infinity) return {};
  std::vector<PathStep> path{arcs.step_from({0, 0})};
  while (!arcs.ends_path(path.back())) {
    path.push_back(arcs.step_from(BandArcs::target(path.back())));
  }
  return path;
}

void score_from_start(Band& band) {
  const BandArcs arcs(band);
  for (Column& column : band.columns) std::ranges::fill(column.from_start, -infinity);
  band.columns[0].from_start[0] = 0;
  for (int32_t u = 0; u <= band.tokens(); ++u) {
    stop_if_cancelled();
    Column& column = band.columns[u];
    double earlier = -infinity;  // The best `from_start` from which a path may skip to here.
    for (int32_t t = column.frames.first; t <= column.frames.last; ++t) {
      double& reached = column.from_start[t - column.frames.first];
      reached =
          column.state(t) == CellState::absent ? -infinity : std::max(reached, earlier - skip_cost);
      if (t == 0 || band.lull_at(t - 1).last <= t) earlier = -infinity;
      if (band.lull_at(t).last > t) earlier = std::max(earlier, reached);
      if (reached == -infinity) continue;
      arcs.for_each({t, u}, [&](const PathStep& step, double penalty) {
        const BandCell next = BandArcs::target(step);
        Column& entered = band.columns[next.column];
        if (!entered.frames.holds(next.frame)) return;
        double& best = entered.from_start[next.frame - entered.frames.first];
        best = std::max(best, reached + step.score - penalty);
      });
    }
  }
}

}  // namespace transduct::detail::decode
