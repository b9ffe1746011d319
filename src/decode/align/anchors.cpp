// This is seeding and chaining, as used to align DNA. A *seed* is a run of a few tokens that occurs
// both among the heard tokens and in the transcript. A *chain* is a series of seeds that moves
// forward in both. The anchors are the tokens of the best chain, which sparse dynamic programming
// finds over the whole recording, so that a repeated passage goes to the copy that fits the rest.
//
// Scores are in nats. A matched token earns its surprisal, which is minus the log of its frequency.
// A link between two seeds costs about the log of the number of links like it, so a chain of chance
// matches loses more than it earns.
#include "decode/align/anchors.hpp"

#include <numeric>
#include <unordered_map>

#include "runtime/observation.hpp"

namespace transduct::detail::decode {
namespace {

constexpr int32_t no_seed = -1;
/// A common run occurs at many places in the transcript. Only this many are tried round each
/// position where the run is expected.
constexpr int64_t most_places = 24;
/// A link that skips more tokens than this is a *jump*, whose cost does not depend on its length.
constexpr int32_t longest_link = 32;

struct Seed {
  int32_t heard, position;  // The indices of the seed's first token in the two sequences.
  int32_t previous;  // The seed before it in its best chain, or `no_seed` if it starts the chain.
  double score;      // The score of the best chain that ends with this seed, after `previous`.
};

/// The best chain so far that a new seed could follow: its score, and its last seed.
struct Link {
  double score = -infinity;
  int32_t seed = no_seed;

  void offer(Link other) {
    if (other.score > score) *this = other;
  }
};

/// The best link at or before each position of the transcript: a Fenwick tree.
class BestBefore {
 public:
  explicit BestBefore(int64_t positions) : nodes_(positions + 1) {}

  void add(int64_t position, Link link) {
    for (int64_t i = position + 1; i < std::ssize(nodes_); i += i & -i) nodes_[i].offer(link);
  }

  Link at(int64_t position) const {
    Link best;
    for (int64_t i = position + 1; i > 0; i -= i & -i) best.offer(nodes_[i]);
    return best;
  }

 private:
  std::vector<Link> nodes_;
};

/// An index of the transcript, which finds the places where a run of `length` tokens occurs.
class RunIndex {
 public:
  RunIndex(std::span<const int32_t> transcript, int32_t length)
      : transcript_(transcript),
        length_(length),
        places_(std::max<int64_t>(std::ssize(transcript) - length + 1, 0)) {
    std::iota(places_.begin(), places_.end(), 0);
    std::ranges::stable_sort(places_, std::ranges::lexicographical_compare,
                             [&](int32_t place) { return run_at(place); });
  }

  /// The places of `run` that are nearest to each of the `expected` positions, at most
  /// `most_places` for each, from the last to the first.
  std::vector<int32_t> places_of(std::span<const int32_t> run,
                                 std::initializer_list<int64_t> expected) const {
    // Not `equal_range`, since Clang 14 can't compile libstdc++'s subranges.
    const auto run_of = [&](int32_t place) { return run_at(place); };
    const auto before = std::ranges::lexicographical_compare;
    const auto begin = std::ranges::lower_bound(places_, run, before, run_of);
    const auto end = std::ranges::upper_bound(places_, run, before, run_of);
    const int64_t total = end - begin, count = std::min(total, most_places);
    std::vector<int32_t> found;
    for (const int64_t place : expected) {
      const int64_t middle = std::lower_bound(begin, end, place) - begin;
      const int64_t first = std::clamp<int64_t>(middle - count / 2, 0, total - count);
      found.insert(found.end(), begin + first, begin + first + count);
    }
    std::ranges::sort(found, std::greater());
    found.erase(std::unique(found.begin(), found.end()), found.end());
    return found;
  }

 private:
  std::span<const int32_t> run_at(int32_t place) const {
    return transcript_.subspan(place, length_);
  }

  std::span<const int32_t> transcript_;
  int32_t length_;
  // All positions, sorted by the run that starts there, then by position.
  std::vector<int32_t> places_;
};

/// Entry j is the summed surprisal of the transcript's first j tokens. A token's frequency is
/// counted over both sequences.
std::vector<double> running_surprisal(std::span<const Emission> heard,
                                      std::span<const int32_t> transcript, int32_t vocabulary) {
  // Added to every count, or a short text's tokens would seem common.
  constexpr double prior = 0.1;
  std::unordered_map<int32_t, double> counts;
  for (const Emission& emission : heard) ++counts[emission.token];
  for (const int32_t token : transcript) ++counts[token];
  const auto total = static_cast<double>(heard.size() + transcript.size()) + prior * vocabulary;
  std::vector<double> sums{0};
  for (const int32_t token : transcript) {
    sums.push_back(sums.back() + std::log(total / (counts[token] + prior)));
  }
  return sums;
}

/// The number of tokens in a seed, such that a match is seldom by chance: about 3 word pieces, or 5
/// letters.
int32_t seed_length(const std::vector<double>& surprisal) {
  constexpr double seed_nats = 12, shortest = 2, longest = 16;
  const double per_token = surprisal.back() / static_cast<double>(surprisal.size() - 1);
  const double length = std::ceil(seed_nats / std::max(per_token, seed_nats / longest));
  return static_cast<int32_t>(std::max(length, shortest));
}

/// Goes through the heard tokens in order, and finds the best chain that ends with each seed.
class Chains {
 public:
  Chains(std::span<const Emission> heard, std::span<const int32_t> transcript, int32_t vocabulary)
      : heard_(heard),
        transcript_(transcript),
        surprisal_(running_surprisal(heard, transcript, vocabulary)),
        length_(seed_length(surprisal_)),
        log_pairs_(std::log(static_cast<double>(heard.size() * transcript.size()))),
        newest_(transcript.size(), no_seed),
        newest_ended_(transcript.size(), no_seed),
        jumps_(std::ssize(transcript)) {}

  std::vector<Anchor> best() {
    const RunIndex index(transcript_, length_);
    std::vector<int32_t> run(length_);
    for (int32_t i = 0; i + length_ <= std::ssize(heard_); ++i) {
      stop_if_cancelled();
      end_seeds_before(i);
      std::ranges::transform(heard_.subspan(i, length_), run.begin(), &Emission::token);
      // The run is expected at four positions: as far from the start as it was heard, as far from
      // the end, at the same share of the length, and where the best chain so far ends.
      const int64_t written = std::ssize(transcript_), heard = std::ssize(heard_);
      const int64_t onward = leader_.seed == no_seed ? 0 : seeds_[leader_.seed].position;
      const auto places =
          index.places_of(run, {i, written - (heard - i), i * written / heard, onward});
      // The places go from last to first, since `add_seed` must find the previous heard token's
      // seed in `newest_`, not this token's.
      for (const int32_t place : places) add_seed(i, place);
    }
    return anchors_of(best_last_seed());
  }

 private:
  /// The cost of a link that skips `heard` heard tokens and `written` tokens of the transcript. It
  /// is infinite for a jump.
  static double link_cost(int64_t heard, int64_t written) {
    constexpr double least = 2;
    if (heard == 0 && written == 0) return 0;
    if (std::max(heard, written) > longest_link) return infinity;
    return least + 2 * std::log(static_cast<double>((heard + 1) * (written + 1))) +
           static_cast<double>(std::abs(heard - written));
  }

  /// A small reward for a jump that begins or ends before heard token i, if a pause comes before
  /// that token. It decides between cuts that match equally well.
  double pause_bonus(int64_t i) const {
    constexpr int64_t long_pause = 8;  // In frames.
    constexpr double most = 2;
    if (i == 0 || i == std::ssize(heard_)) return most;
    const int64_t pause = std::min(heard_[i].frame - heard_[i - 1].frame, long_pause);
    return most * static_cast<double>(pause) / long_pause;
  }

  /// The cost of one end of a jump, before heard token i. A chain that starts late or ends early
  /// pays for one end.
  double half_jump_cost(int64_t i) const { return log_pairs_ + extra_nats - pause_bonus(i); }

  /// Makes the seeds that end before heard token i available for later seeds to link to.
  void end_seeds_before(int32_t i) {
    for (; ended_ < std::ssize(seeds_) && seeds_[ended_].heard + length_ <= i; ++ended_) {
      const Seed& seed = seeds_[ended_];
      newest_ended_[seed.position] = ended_;
      jumps_.add(seed.position, {seed.score - half_jump_cost(seed.heard + length_), ended_});
    }
  }

  /// Adds the seed that starts at heard token i and position j. Its chain is the best of four: it
  /// starts here, jumps here, links from a seed shortly before, or extends the seed that is one
  /// token earlier in both sequences.
  void add_seed(int32_t i, int32_t j) {
    Link best{-std::min(link_cost(i, j), half_jump_cost(i)), no_seed};
    Link jump = jumps_.at(j - length_);
    jump.score -= half_jump_cost(i);
    best.offer(jump);
    for (int32_t skipped = 0; skipped <= std::min(longest_link, j - length_); ++skipped) {
      const int32_t before = newest_ended_[j - length_ - skipped];
      if (before == no_seed || seeds_[before].score <= best.score) continue;
      const Seed& seed = seeds_[before];
      best.offer({seed.score - link_cost(i - length_ - seed.heard, skipped), before});
    }
    best.score += surprisal_[j + length_] - surprisal_[j];

    const int32_t overlapped = j > 0 ? newest_[j - 1] : no_seed;
    if (overlapped != no_seed && seeds_[overlapped].heard == i - 1) {
      const double last_token = surprisal_[j + length_] - surprisal_[j + length_ - 1];
      best.offer({seeds_[overlapped].score + last_token, overlapped});
    }
    newest_[j] = static_cast<int32_t>(seeds_.size());
    seeds_.push_back({i, j, best.seed, best.score});
    leader_.offer({best.score, newest_[j]});
  }

  /// The last seed of the best chain, once each chain has paid for the tokens left after it. It is
  /// `no_seed` if no chain scores above 0.
  int32_t best_last_seed() const {
    Link best{0, no_seed};
    for (int32_t s = 0; s < std::ssize(seeds_); ++s) {
      const int32_t i = seeds_[s].heard + length_, j = seeds_[s].position + length_;
      const double to_end = link_cost(std::ssize(heard_) - i, std::ssize(transcript_) - j);
      best.offer({seeds_[s].score - std::min(to_end, half_jump_cost(i)), s});
    }
    return best.seed;
  }

  std::vector<Anchor> anchors_of(int32_t last) const {
    std::vector<Anchor> anchors;
    for (int32_t s = last; s != no_seed; s = seeds_[s].previous) {
      for (int32_t k = length_ - 1; k >= 0; --k) {
        const Anchor anchor{seeds_[s].heard + k, seeds_[s].position + k};
        if (anchors.empty() || anchor.heard < anchors.back().heard) anchors.push_back(anchor);
      }
    }
    std::ranges::reverse(anchors);
    return anchors;
  }

  static constexpr double extra_nats = 4;  // Words follow each other more often than by chance.

  std::span<const Emission> heard_;
  std::span<const int32_t> transcript_;
  std::vector<double> surprisal_;
  int32_t length_;
  double log_pairs_;         // The log of the number of places that a jump could lead to.
  std::vector<Seed> seeds_;  // In the order of `heard`.
  int32_t ended_ = 0;        // How many seeds `end_seeds_before` has made available.
  // For each position of the transcript: the last seed there, and the last one that has ended.
  std::vector<int32_t> newest_, newest_ended_;
  BestBefore jumps_;  // The ended seeds' chains, each less the cost of a jump's first end.
  Link leader_;       // The best of all chains so far.
};

}  // namespace

std::vector<Anchor> find_anchors(std::span<const Emission> heard,
                                 std::span<const int32_t> transcript, int32_t vocabulary) {
  if (heard.empty() || transcript.empty()) return {};
  return Chains(heard, transcript, vocabulary).best();
}

}  // namespace transduct::detail::decode
