// The interface between a search and the decoding loop. A search looks for the likeliest tokens of
// one utterance, but runs no network: it asks for cells, and goes on when it has received their
// scores. The loop in steps.hpp can so score the cells of many searches in one product.
#pragma once

#include "decode/networks/joiner.hpp"
#include "decode/search/hotwords.hpp"

namespace transduct::detail::decode {

/// The predictor's state and output after some token sequence. A search makes a prefix without
/// running the predictor; the loop does that when a cell first needs the output.
struct Prefix {
  int32_t last_token;           // The blank, for the empty sequence.
  PredictorState state{};       // Before `last_token` until the predictor has run, then after it.
  std::vector<float> output{};  // Empty until the predictor has run.

  /// The prefix that is one token longer. The predictor must have run for this one.
  std::shared_ptr<Prefix> extended(int32_t token) const {
    return std::make_shared<Prefix>(Prefix{token, state});
  }
};

/// The frames that an utterance has so far.
struct Extent {
  int64_t frames;
  bool ended;  // No more will come.
};

/// A cell that a search wants scored.
struct Request {
  Prefix* prefix;
  int64_t frame;
  int64_t hypothesis;  // Comes back with the scores, so that a beam knows who asked.
};

struct Requests {
  std::vector<Request> needed;
  /// Cells that may be needed soon, the likeliest first. The loop scores them only if its product
  /// has rows to spare, and the result is the same either way.
  std::vector<Request> ahead;
};

/// Searches keep a reference to their settings, which must therefore outlive them.
struct SearchSettings {
  const ArcRules& rules;
  int64_t beam, max_symbols;
  Hotwords hotwords;
  int64_t restart_after = 0;  // In frames, or 0 for no restarts.
  /// Nats that greedy search takes off blank as it chooses, not as it scores. A beam ignores this.
  double blank_penalty = 0;
};

class Search {
 public:
  virtual ~Search() = default;
  virtual std::unique_ptr<Search> clone() const = 0;

  /// Goes as far as the scored cells allow, and appends the tokens that can no longer change to
  /// `settled`. Returns the cells that it needs next. If none is needed, the search has finished or
  /// waits for more frames.
  virtual Requests advance(Extent extent, std::vector<Emission>& settled) = 0;
  /// Gives the search the scores of a cell that the last `advance` asked for.
  virtual void receive(const Request& request, Scores scores) = 0;

  /// The earliest frame that the search may still ask for. A stream need not keep those before it.
  virtual int64_t first_open_frame() const = 0;
  /// At most `count` hypotheses, best first, each without the tokens that are in `settled`.
  virtual std::vector<Hypothesis> best(int64_t count) const = 0;
};

/// A greedy or beam search, which never restarts its predictor. The search of restarting.cpp is
/// built from these, and pauses them to check their tokens.
class PlainSearch : public Search {
 public:
  static constexpr int64_t no_pause = std::numeric_limits<int64_t>::max();

  virtual std::unique_ptr<PlainSearch> copy() const = 0;
  std::unique_ptr<Search> clone() const final { return copy(); }

  /// As `advance`, but the search also stops once `next_frame()` has reached the frame `pause`.
  virtual Requests advance_to(int64_t pause, Extent extent, std::vector<Emission>& settled) = 0;
  Requests advance(Extent extent, std::vector<Emission>& settled) final {
    return advance_to(no_pause, extent, settled);
  }

  /// The frame of the search's next step. Every hypothesis has left the frames before it.
  virtual int64_t next_frame() const = 0;
};

/// Where a search begins, with a fresh predictor.
struct Start {
  int64_t frame = 0;
  /// Whether a beam's first arc must be a label, because a probe (see restarting.cpp) emitted one
  /// at this frame. Greedy search ignores it, since it makes the probe's choice anyway.
  bool with_label = false;
};

std::unique_ptr<PlainSearch> make_greedy_search(const SearchSettings& settings, Start start = {});
std::unique_ptr<PlainSearch> make_beam_search(const SearchSettings& settings, Start start = {});

/// The greedy or beam search that the settings ask for.
inline std::unique_ptr<PlainSearch> make_plain_search(const SearchSettings& settings,
                                                      Start start = {}) {
  const bool is_greedy = settings.beam == 1 && settings.hotwords.empty();
  return is_greedy ? make_greedy_search(settings, start) : make_beam_search(settings, start);
}

/// A search that starts again, with a fresh predictor, wherever the old one misses speech or
/// repeats itself.
std::unique_ptr<Search> make_restarting_search(const SearchSettings& settings);

}  // namespace transduct::detail::decode
