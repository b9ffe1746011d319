// Greedy decoding. Each step takes the cell's likeliest token and, under TDT, its likeliest
// duration.
//
// That rule can take steps that the loss's lattice lacks, but the score always counts the lattice's
// own paths, so that it compares with the loss and with a beam's scores. When `max_symbols` forces
// a move to the next frame, the score pays for a blank. When the last step overshoots the end, or
// reaches it by an arc that may not end a path, the score sums all the ways to end by blanks
// instead.
#include <map>

#include "decode/search/search.hpp"

namespace transduct::detail::decode {
namespace {

/// The score of the arc with this duration, or -inf if there is none.
double score_of(const std::vector<ScoredArc>& arcs, int32_t duration) {
  double score = -infinity;
  for (const ScoredArc& arc : arcs) {
    if (arc.duration == duration) score = std::max(score, arc.score);
  }
  return score;
}

class Greedy final : public PlainSearch {
 public:
  Greedy(const SearchSettings& settings, Start start)
      : settings_(settings),
        prefix_(std::make_shared<Prefix>(Prefix{settings.rules.blank})),
        frame_(start.frame),
        last_step_{start.frame} {}

  std::unique_ptr<PlainSearch> copy() const override { return std::make_unique<Greedy>(*this); }

  Requests advance_to(int64_t pause, Extent extent, std::vector<Emission>& settled) override {
    while (frame_ < std::min(pause, extent.frames)) {
      cells_.erase(cells_.begin(), cells_.lower_bound(frame_));
      if (cells_.empty() || cells_.begin()->first != frame_) return coming_frames(extent.frames);
      step(cells_.begin()->second, settled);
    }
    // If the utterance has ended and the last step is no valid end of a path, ask for the cells
    // from that step's frame on, and `land`.
    const bool has_landed = settings_.rules.may_land(extent.frames - frame_, last_step_.by_label);
    if (frame_ >= pause || !extent.ended || has_landed) return {};
    Requests requests;
    for (int64_t frame = last_step_.frame; frame < extent.frames; ++frame) {
      if (!cells_.contains(frame)) requests.needed.push_back({prefix_.get(), frame, 0});
    }
    if (requests.needed.empty()) land(extent.frames);
    return requests;
  }

  void receive(const Request& request, Scores scores) override {
    const ArcRules& rules = settings_.rules;
    const Label label = scores.best_label(), blank = scores.best_blank;
    // A tie goes to the lower token, as in an argmax over the logits.
    const double to_beat = blank.score - settings_.blank_penalty;
    const bool emits =
        label.score > to_beat || (label.score == to_beat && label.token < blank.token);
    int32_t duration = scores.likeliest_duration;
    if (!emits) {
      duration = rules.durations() == 0 ? rules.blank_arcs[rules.blank - blank.token].duration
                                        : std::max(duration, 1);
    }
    cells_[request.frame] = {emits, label, duration, std::move(scores.arcs)};
  }

  int64_t next_frame() const override { return frame_; }
  int64_t first_open_frame() const override { return last_step_.frame; }

  // The hypothesis has no tokens, since `step` has settled them all.
  std::vector<Hypothesis> best(int64_t /*count*/) const override { return {{.score = score_}}; }

 private:
  /// The greedy choice at a frame, after the current prefix.
  struct Choice {
    bool emits;
    Label label;
    int32_t duration;
    CellArcs arcs;
  };

  /// What `land` needs of the latest step, in case that turns out to be the last.
  struct LastStep {
    int64_t frame = 0;
    bool by_label = false;
    /// Where the closing blanks may start, in frames after `frame`, and the score up to there.
    std::vector<ScoredArc> starts{};
  };

  /// Follows the choice at `frame_`. A greedy token is final at once.
  void step(const Choice& choice, std::vector<Emission>& settled) {
    const bool is_forced = symbols_ == settings_.max_symbols;
    const bool emits = choice.emits && !is_forced;
    const int32_t duration = is_forced ? 1 : choice.duration;
    blank_share_ += ((emits ? 0 : 1) - blank_share_) / steps_remembered;
    if (emits) {
      score_ += choice.label.score;
      last_step_ = {frame_, true, choice.arcs.labels};
      for (ScoredArc& start : last_step_.starts) start.score += score_;
      score_ += score_of(choice.arcs.labels, duration);
      const auto confidence = static_cast<float>(std::exp(choice.label.score));
      settled.push_back({frame_, choice.label.token, duration, confidence});
      prefix_ = prefix_->extended(choice.label.token);
      cells_.clear();  // The cells were of the old prefix. This also destroys `choice`.
    } else {
      last_step_ = {frame_, false, {{0, score_}}};
      score_ += score_of(choice.arcs.blanks, duration);
    }
    symbols_ = duration == 0 ? symbols_ + 1 : 0;
    frame_ += duration;
  }

  /// Ends the search. The score becomes the total of the paths that go from the last step to `end`
  /// by blanks alone.
  void land(int64_t end) {
    const int64_t span = end - last_step_.frame;
    std::vector<double> reached(span + 1, -infinity);
    for (const ScoredArc& start : last_step_.starts) {
      if (start.duration < span) reached[start.duration] = start.score;
    }
    for (int64_t from = 0; from < span; ++from) {
      for (const ScoredArc& arc : cells_.at(last_step_.frame + from).arcs.blanks) {
        const int64_t to = from + arc.duration;
        if (to <= span) reached[to] = log_sum(reached[to], reached[from] + arc.score);
      }
    }
    score_ = reached[span];
    frame_ = end;
    last_step_.by_label = false;
  }

  /// Asks for the current frame and some after it. Blanks leave the predictor as it is, so a run of
  /// them can be scored in one product. Half of a typical run is asked for as needed, and up to two
  /// runs as cells `ahead`.
  Requests coming_frames(int64_t end) const {
    constexpr double longest_run = 16;
    const double run = blank_share_ / std::max(1 - blank_share_, 1 / longest_run);
    const int64_t needed = 1 + static_cast<int64_t>(run / 2);
    const int64_t wanted = 1 + static_cast<int64_t>(run * 2);
    Requests requests;
    for (int64_t i = 0; i < wanted && frame_ + i < end; ++i) {
      (i < needed ? requests.needed : requests.ahead).push_back({prefix_.get(), frame_ + i, 0});
    }
    return requests;
  }

  static constexpr double steps_remembered = 16;

  const SearchSettings& settings_;
  std::shared_ptr<Prefix> prefix_;
  std::map<int64_t, Choice> cells_;  // By frame.
  int64_t frame_, symbols_ = 0;      // `symbols_` tokens have been emitted at `frame_`.
  double score_ = 0;
  LastStep last_step_;
  double blank_share_ = 0.5;  // The share of blanks among about the last `steps_remembered` steps.
};

}  // namespace

std::unique_ptr<PlainSearch> make_greedy_search(const SearchSettings& settings, Start start) {
  return std::make_unique<Greedy>(settings, start);
}

}  // namespace transduct::detail::decode
