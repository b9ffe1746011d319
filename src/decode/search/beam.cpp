// Beam search, frame by frame, over the lattice of the model's loss.
//
// The beam holds *candidates*, which are token sequences. Many paths spell the same tokens, and
// since arcs have different durations, those paths may stand at different frames. A candidate's
// score is the total of all its paths, so the timings of one text never crowd out other texts. No
// path in the beam is an extension of another, which makes those totals comparable.
//
// A *round* takes every path that stands at the earliest frame. It follows their blanks, merges the
// labels that lead to another candidate, and lets the sequences that the other labels make compete
// with the candidates. The best `beam` of them all are the next candidates.
#include <deque>

#include "decode/search/candidate.hpp"
#include "decode/search/top_scores.hpp"
#include "runtime/observation.hpp"

namespace transduct::detail::decode {
namespace {

/// The paths of one candidate that stand at a round's frame, and the arcs by which they may emit a
/// label.
struct Source {
  int64_t candidate;
  Paths paths;
  std::vector<ScoredArc> label_arcs;
  std::vector<int32_t> merged{};  // Sorted: the labels after which they spell another candidate.
};

/// A sequence that competes for the beam: a candidate, or a source's candidate and one label more.
struct Contender {
  int64_t candidate;
  const Source* source = nullptr;  // Null for the candidate itself; `label` is then unused.
  Label label{};

  bool operator==(const Contender& other) const {
    return candidate == other.candidate && source == other.source &&
           label.token == other.label.token;
  }
};

class Beam final : public PlainSearch {
 public:
  Beam(const SearchSettings& settings, Start start)
      : settings_(settings), needs_label_(start.with_label) {
    beam_.push_back({std::make_shared<Prefix>(Prefix{settings.rules.blank})});
    beam_.front().paths.push_back({start.frame, 0, 0, 0, {}});
  }

  std::unique_ptr<PlainSearch> copy() const override { return std::make_unique<Beam>(*this); }

  Requests advance_to(int64_t pause, Extent extent, std::vector<Emission>& settled) override {
    // Near the end some arcs are ruled out. A stream does not know its end yet, so it stays `reach`
    // frames back, where all arcs are allowed.
    const int64_t end = extent.ended ? extent.frames : extent.frames - settings_.rules.reach + 1;
    for (int64_t frame = next_frame(); frame < std::min(pause, end); frame = next_frame()) {
      Requests requests = missing_cells(frame, extent.frames);
      if (!requests.needed.empty()) return requests;
      run_round(frame, extent.frames);
      settle(beam_, horizon(), settled);
    }
    return {};
  }

  void receive(const Request& request, Scores scores) override {
    beam_[request.hypothesis].cells.insert_or_assign(request.frame, ScoredCell(std::move(scores)));
  }

  int64_t first_open_frame() const override { return next_frame(); }

  int64_t next_frame() const override {
    int64_t frame = std::numeric_limits<int64_t>::max();
    for (const Candidate& candidate : beam_) {
      for (const Paths& paths : candidate.paths) frame = std::min(frame, paths.frame);
    }
    return frame;
  }

  std::vector<Hypothesis> best(int64_t count) const override {
    std::vector<std::pair<double, const Candidate*>> ranked;
    ranked.reserve(beam_.size());
    for (const Candidate& candidate : beam_) {
      ranked.emplace_back(candidate.score() + settings_.hotwords.earned(candidate.match),
                          &candidate);
    }
    std::ranges::stable_sort(ranked, [](auto a, auto b) { return a.first > b.first; });
    std::vector<Hypothesis> found(std::min<int64_t>(count, std::ssize(ranked)));
    for (std::size_t i = 0; i < found.size(); ++i) {
      found[i] = {ranked[i].second->likeliest().emissions, ranked[i].second->score()};
    }
    return found;
  }

 private:
  /// A prefix that was in the beam lately. A pruned sequence is often proposed again a frame later,
  /// and the cache then spares the predictor a step.
  struct CachedPrefix {
    std::shared_ptr<Prefix> parent, prefix;
  };

  /// How many tokens back the candidates may differ. Without a bound, the beam of a long recording
  /// fills with near ties from long ago, has no room for new ones, and never settles a token.
  int64_t horizon() const {
    constexpr int64_t per_candidate = 8, least = 32, most = 256;
    return std::clamp(per_candidate * settings_.beam, least, most) + settings_.hotwords.longest();
  }

  /// The cells that the round at `frame` still lacks, and as `ahead` those of the next few frames.
  Requests missing_cells(int64_t frame, int64_t frames) {
    constexpr int64_t frames_ahead = 4;
    // Under TDT a candidate needs only the frames at which its paths stand. Otherwise blanks take
    // it through every frame.
    const bool needs_each = settings_.rules.durations() == 0;
    Requests requests;
    for (int64_t at = frame; at <= frame + frames_ahead && at < frames; ++at) {
      for (int64_t i = 0; i < std::ssize(beam_); ++i) {
        const Candidate& candidate = beam_[i];
        if (candidate.cells.contains(at)) continue;
        if (!candidate.waits_at(at) && !(needs_each && at > frame)) continue;
        (at == frame ? requests.needed : requests.ahead).push_back({candidate.prefix.get(), at, i});
      }
    }
    return requests;
  }

  void run_round(int64_t frame, int64_t frames) {
    std::vector<Source> sources = follow_blanks(frame, frames);
    merge_labels(sources, frame);
    const Hotwords& hotwords = settings_.hotwords;
    // `leading` ranks with the promised boost. It holds one contender more than the beam, whose
    // score is the floor below which paths are dropped. `unaided` finds the best by earned boost
    // alone. That contender always stays, or hotwords that are begun and never completed could
    // crowd out what was said.
    TopScores<Contender> leading(settings_.beam + 1), unaided(1);
    const auto offer = [&](double score, const Match& match, const Contender& contender) {
      leading.offer(score + hotwords.promised(match), contender);
      unaided.offer(score + hotwords.earned(match), contender);
    };
    offer_labels(sources, frame, offer, [&] { return std::min(leading.floor(), unaided.floor()); });
    for (int64_t i = 0; i < std::ssize(beam_); ++i) offer(beam_[i].score(), beam_[i].match, {i});

    const double floor = leading.floor();
    std::vector<Contender> kept;
    for (const auto& entry : std::move(leading).sorted()) {
      if (std::ssize(kept) < settings_.beam) kept.push_back(entry.item);
    }
    if (kept.empty()) return give_up(sources.front());
    const Contender safest = std::move(unaided).sorted().front().item;
    if (std::ranges::find(kept, safest) == kept.end()) kept.push_back(safest);
    replace_beam(kept, floor);
  }

  /// Takes the paths that stand at `frame` out of their candidates, and puts them back further on,
  /// by each blank arc. Returns the paths as they were, for their labels.
  std::vector<Source> follow_blanks(int64_t frame, int64_t frames) {
    const auto may_land = [&](ScoredArc arc, bool by_label) {
      return settings_.rules.may_land(frames - frame - arc.duration, by_label);
    };
    std::vector<Source> sources;
    for (int64_t i = 0; i < std::ssize(beam_); ++i) {
      Candidate& candidate = beam_[i];
      candidate.cells.erase(candidate.cells.begin(), candidate.cells.lower_bound(frame));
      if (!candidate.waits_at(frame)) continue;
      Source source{i, candidate.take(frame), {}};
      const CellArcs& arcs = candidate.cells.at(frame).scores.arcs;
      const bool may_emit = source.paths.symbols < settings_.max_symbols;
      for (const ScoredArc arc : arcs.labels) {
        if (may_emit && may_land(arc, true)) source.label_arcs.push_back(arc);
      }
      const bool must_emit = needs_label_ && !source.label_arcs.empty();
      for (const ScoredArc arc : arcs.blanks) {
        if (!must_emit && may_land(arc, false)) candidate.add(source.paths, arc, nullptr);
      }
      sources.push_back(std::move(source));
    }
    needs_label_ = false;
    return sources;
  }

  /// Where a source and one more label spell a candidate, adds those paths to the candidate. A
  /// label that is far down in its cell is left out, since it adds next to nothing.
  void merge_labels(std::vector<Source>& sources, int64_t frame) {
    std::unordered_map<std::uint64_t, Source*> by_hash;
    std::vector<const Source*> own_source(beam_.size());
    for (Source& source : sources) {
      own_source[source.candidate] = &source;
      if (!source.label_arcs.empty()) by_hash[beam_[source.candidate].hash] = &source;
    }
    for (std::size_t i = 0; i < beam_.size(); ++i) {
      Candidate& child = beam_[i];
      const auto found = by_hash.find(child.parent_hash);
      if (found == by_hash.end()) continue;
      Source& source = *found->second;
      // A candidate whose paths are all in a source is known by that source's tokens.
      const Paths& any = child.paths.empty() ? own_source[i]->paths : child.paths.front();
      if (!is_one_longer(any.emissions, source.paths.emissions)) continue;
      const Candidate& parent = beam_[source.candidate];
      const Scores& scores = parent.cells.at(frame).scores;
      const Label label = scores.label(any.emissions.back().token);
      source.merged.push_back(label.token);
      if (!is_leading(label, scores, parent.match, settings_.hotwords, settings_.beam)) continue;
      for (const ScoredArc arc : source.label_arcs) child.add(source.paths, arc, &label);
    }
    for (Source& source : sources) std::ranges::sort(source.merged);
  }

  static bool is_one_longer(std::span<const Emission> child, std::span<const Emission> parent) {
    return !child.empty() && std::ranges::equal(child.first(child.size() - 1), parent, {},
                                                &Emission::token, &Emission::token);
  }

  /// Offers each new sequence that a source and a label make, if it can rank above `floor()`.
  template <class Offer, class Floor>
  void offer_labels(const std::vector<Source>& sources, int64_t frame, const Offer& offer,
                    const Floor& floor) const {
    constexpr double rounding = 1e-6;  // `offer` decides exactly, so this test may be generous.
    for (const Source& source : sources) {
      stop_if_cancelled();
      double arcs_total = -infinity;
      for (const ScoredArc arc : source.label_arcs) arcs_total = log_sum(arcs_total, arc.score);
      if (arcs_total == -infinity) continue;
      const Candidate& parent = beam_[source.candidate];
      const double before = source.paths.score + arcs_total + rounding;
      for_boosted_labels(
          parent.cells.at(frame).scores, parent.match, settings_.hotwords,
          [&] { return floor() - before; },
          [&](Label label, const Match& after) {
            if (std::ranges::binary_search(source.merged, label.token)) return;
            offer(source.paths.score + label.score + arcs_total, after,
                  {source.candidate, &source, label});
          });
    }
  }

  /// Makes the kept contenders the new beam. Their paths that rank below `floor` are dropped, as
  /// each would cost a row of the joiner, but every candidate keeps its likeliest.
  void replace_beam(const std::vector<Contender>& kept, double floor) {
    std::vector<Candidate> next(kept.size());
    for (std::size_t i = 0; i < kept.size(); ++i) {
      if (kept[i].source != nullptr) next[i] = extend(*kept[i].source, kept[i].label);
    }
    for (std::size_t i = 0; i < kept.size(); ++i) {
      if (kept[i].source == nullptr) next[i] = std::move(beam_[kept[i].candidate]);
      const double least =
          std::min(floor - settings_.hotwords.promised(next[i].match), next[i].likeliest().score);
      std::erase_if(next[i].paths, [&](const Paths& paths) { return paths.score < least; });
    }
    beam_ = std::move(next);
  }

  /// The new candidate that a source's paths and a label make.
  Candidate extend(const Source& source, Label label) {
    const Candidate& parent = beam_[source.candidate];
    Candidate child{cached_prefix(parent.prefix, label.token), hash_after(parent.hash, label.token),
                    parent.hash, settings_.hotwords.after(parent.match, label.token)};
    for (const ScoredArc arc : source.label_arcs) child.add(source.paths, arc, &label);
    return child;
  }

  /// The prefix of `parent` and `token`. A new one replaces the oldest in a full cache.
  std::shared_ptr<Prefix> cached_prefix(const std::shared_ptr<Prefix>& parent, int32_t token) {
    constexpr int64_t per_candidate = 4, most = 256;
    for (const CachedPrefix& cached : cache_) {
      if (cached.parent == parent && cached.prefix->last_token == token) return cached.prefix;
    }
    if (std::ssize(cache_) == std::min(per_candidate * settings_.beam, most)) cache_.pop_front();
    cache_.push_back({parent, parent->extended(token)});
    return cache_.back().prefix;
  }

  /// Ends a search in which no path can reach the end, as may happen if the durations lack 1. The
  /// source's text is kept with the score -inf, at a frame that never comes.
  void give_up(const Source& source) {
    constexpr int64_t never = std::numeric_limits<int64_t>::max();
    Candidate last = std::move(beam_[source.candidate]);
    last.paths = {{never, 0, -infinity, -infinity, source.paths.emissions}};
    beam_ = {std::move(last)};
  }

  const SearchSettings& settings_;
  bool needs_label_;             // `Start::with_label`, until the first round is over.
  std::vector<Candidate> beam_;  // The best first, by score and promised boost.
  std::deque<CachedPrefix> cache_;
};

}  // namespace

std::unique_ptr<PlainSearch> make_beam_search(const SearchSettings& settings, Start start) {
  return std::make_unique<Beam>(settings, start);
}

}  // namespace transduct::detail::decode
