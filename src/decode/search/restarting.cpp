// A search that restarts its predictor when that has lost track of the audio. A model that was
// trained on single sentences may answer a second recording in the same stream with blanks, and may
// repeat a phrase after an unfinished sentence.
//
// The *main search* is an ordinary greedy or beam search. A *probe* is a short greedy search from a
// fresh predictor, which tells those two faults from true silence and true speech. Each time that
// the main search has left a frame, its best hypothesis is checked by two rules:
//
// 1. A probe decodes each *gap* between its tokens, when the gap ends or has lasted `restart_after`
//    frames. If the probe hears speech there, the main search restarts at the probe's first token.
//    If it hears tokens that are not speech, a new probe begins one frame after the first.
//    A gap that ends within the first `restart_after` frames is left alone.
// 2. If the tokens of a frame end a burst (see restart_signs.hpp), and a probe emits nothing in the
//    burst's frames, the main search restarts at that frame.
//
// A restart makes the best hypothesis's earlier tokens final, and drops the others. So a token is
// not final before it is checked. A check reads no frame that the main search has not left, so the
// result is the same however a stream is cut into pieces.
#include <set>

#include "decode/search/restart_signs.hpp"
#include "decode/search/search.hpp"

namespace transduct::detail::decode {
namespace restarts {
namespace {

/// Owns a search, or none. Unlike a plain `unique_ptr` it can be copied, which copies the search.
struct OwnedSearch : std::unique_ptr<PlainSearch> {
  OwnedSearch() = default;
  OwnedSearch(const OwnedSearch& other) : unique_ptr(other ? other->copy() : nullptr) {}
  using unique_ptr::operator=;
};

/// A probe, and the tokens that it has heard so far. `search` is null between probes.
struct Probe {
  OwnedSearch search;
  std::vector<Emission> heard;
  std::set<int64_t> onsets;  // Frames at which a first token would clearly begin speech.

  void end() {
    search.reset();
    heard.clear();
    onsets.clear();
  }
};

class Restarting final : public Search {
 public:
  explicit Restarting(const SearchSettings& settings) : settings_(settings) {
    main_ = make_plain_search(settings);
  }

  std::unique_ptr<Search> clone() const override { return std::make_unique<Restarting>(*this); }

  Requests advance(Extent extent, std::vector<Emission>& settled) override {
    while (true) {
      // The main search pauses after each frame for a check. After the last frame's check it is run
      // to its end, and is checked once more.
      const bool is_last = extent.ended && extent.frames < check_;
      Requests requests = ask(*main_, is_last ? PlainSearch::no_pause : check_, extent, held_);
      const bool is_due = is_last || std::min(main_->next_frame(), extent.frames) >= check_;
      if (!requests.needed.empty() || !is_due) return requests;

      const Hypothesis leader = std::move(best(1).front());
      Verdict verdict = check(leader.emissions, settled, extent, is_last);
      if (!verdict.requests.needed.empty()) return std::move(verdict.requests);
      if (verdict.restart) {
        restart(*verdict.restart, leader, settled);
        continue;
      }
      const std::span checked = tokens_before(unchecked_, held_);
      settled.insert(settled.end(), checked.begin(), checked.end());
      held_.erase(held_.begin(), held_.begin() + std::ssize(checked));
      if (is_last) return {};
      ++check_;
    }
  }

  void receive(const Request& request, Scores scores) override {
    Probe& probe = gap_probe_;
    if (asking_ == probe.search.get() && probe.heard.empty() && begins_speech(scores)) {
      probe.onsets.erase(probe.onsets.begin(), probe.onsets.lower_bound(unchecked_));
      probe.onsets.insert(request.frame);
    }
    asking_->receive(request, std::move(scores));
  }

  int64_t first_open_frame() const override {
    // A burst's probe may begin up to `burst_frames` before the first unchecked frame.
    return std::min(main_->first_open_frame(), std::max(start_, unchecked_ - burst_frames));
  }

  std::vector<Hypothesis> best(int64_t count) const override {
    std::vector<Hypothesis> found = main_->best(count);
    for (Hypothesis& hypothesis : found) {
      hypothesis.emissions.insert(hypothesis.emissions.begin(), held_.begin(), held_.end());
      hypothesis.score += earlier_score_;
    }
    return found;
  }

 private:
  /// The outcome of a check: cells that a probe needs before the check can go on, or the place
  /// where the main search must restart. If it has neither, nothing is wrong so far.
  struct Verdict {
    Requests requests{};
    std::optional<Start> restart{};

    bool is_empty() const { return requests.needed.empty() && !restart; }
  };

  /// Advances a search up to frame `pause`, and notes that the scores which come next are for it.
  Requests ask(PlainSearch& search, int64_t pause, Extent extent, std::vector<Emission>& settled) {
    asking_ = &search;
    return search.advance_to(pause, extent, settled);
  }

  /// Advances a probe up to frame `end`. If it is not running, it starts at frame `first`.
  Requests ask(Probe& probe, int64_t first, int64_t end, Extent extent) {
    if (!probe.search) probe.search = make_greedy_search(settings_, {first});
    return ask(*probe.search, end, extent, probe.heard);
  }

  void end_probes() {
    for (Probe* probe : {&gap_probe_, &burst_probe_}) probe->end();
  }

  /// Applies both rules to the best hypothesis, from frame `unchecked_` on. The hypothesis's tokens
  /// are those of `settled` followed by those of `rest`.
  Verdict check(std::span<const Emission> rest, std::span<const Emission> settled, Extent extent,
                bool is_last) {
    const int64_t now = std::min(check_, extent.frames), wait = settings_.restart_after;
    for (std::size_t i = 0; i < rest.size();) {
      const int64_t frame = rest[i].frame;
      const std::span tokens = tokens_before(frame + 1, rest.subspan(i));
      if (frame >= unchecked_) {
        // A beam may yet prefer a hypothesis that lacks these tokens, so the check waits until the
        // beam has settled them, or they are four times `restart_after` frames old.
        if (i >= held_.size() && now - frame < 4 * wait && !is_last) return {};
        Verdict verdict = check_gap(frame, Gap::End::token, extent);
        if (verdict.is_empty()) {
          verdict = check_burst(settled, rest.first(i + tokens.size()), extent);
        }
        if (!verdict.is_empty()) return verdict;
      }
      if (frame_after(tokens.back()) > unchecked_) {
        gap_start_ = unchecked_ = frame_after(tokens.back());
        end_probes();
      }
      i += tokens.size();
    }
    if (!is_last && now - gap_start_ < wait) return {};
    return check_gap(now, is_last ? Gap::End::last_frame : Gap::End::unknown, extent);
  }

  /// Rule 1, for the frames from `unchecked_` to `end`. Each turn of the loop judges a probe's
  /// first token, and moves `unchecked_` past that token unless it begins speech.
  Verdict check_gap(int64_t end, Gap::End followed_by, Extent extent) {
    const int64_t wait = settings_.restart_after;
    if (end < wait) return {};  // So short a start holds one recording, not two.
    const int64_t margin = followed_by == Gap::End::token ? slack(wait) : 1;
    const int64_t pause = end - margin + 1;  // From here on, a probe may hear the next word.
    while (unchecked_ < pause) {
      Requests requests = ask(gap_probe_, unchecked_, pause, extent);
      const std::span heard = tokens_before(pause, gap_probe_.heard);
      unchecked_ =
          heard.empty() ? std::min(gap_probe_.search->next_frame(), end) : heard.front().frame;
      if (heard.empty()) return {std::move(requests)};

      // A model without durations does not say when a word ends. The last word may still be
      // sounding, and a probe would repeat it. So the gap's start moves on for as long as each new
      // probe emits at its first frame.
      const bool may_repeat = settings_.rules.durations() == 0 && gap_start_ > start_;
      if (may_repeat && unchecked_ < gap_start_ + margin) {
        if (unchecked_ == gap_start_) ++gap_start_;
      } else if (gap_probe_.onsets.contains(unchecked_)) {
        if (!requests.needed.empty()) return {std::move(requests)};
        const Finding finding = judge(heard, {gap_start_, end, followed_by}, wait);
        if (finding == Finding::undecided) return {};
        if (finding == Finding::speech) return {.restart = Start{unchecked_, true}};
      }
      ++unchecked_;
      gap_probe_.end();
    }
    return {};
  }

  /// Rule 2, for the last frame of the tokens `settled` and then `rest`.
  Verdict check_burst(std::span<const Emission> settled, std::span<const Emission> rest,
                      Extent extent) {
    const std::optional<int64_t> first = final_burst(settled, rest);
    const int64_t frame = rest.back().frame;
    // A burst from before the last restart does not count, and a restart at `start_` would loop.
    if (!first || *first < start_ || frame == start_) return {};
    Requests requests = ask(burst_probe_, *first, frame + 1, extent);
    const bool emits = !burst_probe_.heard.empty();
    if (!emits && !requests.needed.empty()) return {std::move(requests)};
    return emits ? Verdict{} : Verdict{.restart = Start{frame}};
  }

  /// Settles the leader's tokens before `start`, and replaces the main search by a new one from
  /// there.
  void restart(Start start, const Hypothesis& leader, std::vector<Emission>& settled) {
    const std::span kept = tokens_before(start.frame, leader.emissions);
    settled.insert(settled.end(), kept.begin(), kept.end());
    held_.clear();
    earlier_score_ = leader.score;
    main_ = make_plain_search(settings_, start);
    end_probes();
    start_ = start.frame;
    check_ = start.frame + 1;
    // After a restart with a label, the next one is at a later frame. So restarts can't loop.
    gap_start_ = unchecked_ = start.with_label ? check_ : start_;
  }

  const SearchSettings& settings_;
  OwnedSearch main_;
  std::vector<Emission> held_;  // Tokens that the main search has settled, but are not yet checked.
  Probe gap_probe_, burst_probe_;
  Search* asking_ = nullptr;  // The search whose requests the last `advance` returned.
  int64_t start_ = 0;         // The main search's first frame.
  int64_t check_ = 1;         // The next check is of the frames before this one.
  int64_t unchecked_ = 0;     // No restart can be at a frame before this one.
  int64_t gap_start_ = 0;     // The frame after the last checked token.
  double earlier_score_ = 0;  // The summed scores of the main searches before the last restart.
};

}  // namespace
}  // namespace restarts

std::unique_ptr<Search> make_restarting_search(const SearchSettings& settings) {
  return std::make_unique<restarts::Restarting>(settings);
}

}  // namespace transduct::detail::decode
