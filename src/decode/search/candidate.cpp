#include "decode/search/candidate.hpp"

namespace transduct::detail::decode {

ScoredCell::ScoredCell(Scores given) : scores(std::move(given)) {
  const int64_t labels = scores.strips * scores.strip_width;
  memory.reset(new float[labels + scores.strips]);
  std::copy_n(scores.logits, labels, memory.get());
  std::copy_n(scores.strip_maxima, scores.strips, memory.get() + labels);
  scores.logits = memory.get();
  scores.strip_maxima = memory.get() + labels;
}

double Candidate::score() const {
  double total = -infinity;
  for (const Paths& some : paths) total = log_sum(total, some.score);
  return total;
}

const Paths& Candidate::likeliest() const {
  return *std::ranges::max_element(paths, {}, &Paths::score);
}

bool Candidate::waits_at(int64_t frame) const {
  return std::ranges::find(paths, frame, &Paths::frame) != paths.end();
}

Paths Candidate::take(int64_t frame) {
  const auto found = std::ranges::find(paths, frame, &Paths::frame);
  Paths taken = std::move(*found);
  paths.erase(found);
  return taken;
}

void Candidate::add(const Paths& from, ScoredArc arc, const Label* label) {
  const double step = arc.score + (label ? label->score : 0);
  if (step == -infinity) return;
  const int64_t frame = from.frame + arc.duration;
  if (!waits_at(frame)) {
    paths.push_back({frame, arc.duration == 0 ? from.symbols + 1 : 0, -infinity, -infinity, {}});
  }
  Paths& merged = *std::ranges::find(paths, frame, &Paths::frame);
  merged.score = log_sum(merged.score, from.score + step);
  // The total counts every path, but only the best path keeps its emissions.
  if (from.best_score + step <= merged.best_score) return;
  merged.best_score = from.best_score + step;
  merged.emissions.reserve(from.emissions.size() + 1);
  merged.emissions = from.emissions;
  if (label == nullptr) return;
  const auto confidence = static_cast<float>(std::exp(label->score));
  merged.emissions.push_back({from.frame, label->token, arc.duration, confidence});
}

bool is_leading(Label label, const Scores& scores, const Match& match, const Hotwords& hotwords,
                int64_t count) {
  const int32_t likeliest = scores.best_label().token;
  if (label.token == likeliest) return true;
  const double own = label.score + hotwords.promised(hotwords.after(match, label.token));
  int64_t better = 0;
  for_boosted_labels(
      scores, match, hotwords, [&] { return better < count ? own : infinity; },
      [&](Label other, const Match& after) {
        if (other.token != likeliest && other.score + hotwords.promised(after) > own) ++better;
      });
  return better < count;
}

void settle(std::vector<Candidate>& beam, int64_t horizon, std::vector<Emission>& settled) {
  const std::vector<Emission> leader = beam.front().likeliest().emissions;
  const auto shared_with_leader = [&](const Paths& paths) {
    return std::ranges::mismatch(leader, paths.emissions).in1 - leader.begin();
  };
  int64_t shared = std::ssize(leader);
  for (Candidate& candidate : beam) {
    std::erase_if(candidate.paths, [&](const Paths& paths) {
      return std::ssize(leader) - shared_with_leader(paths) > horizon;
    });
    for (const Paths& paths : candidate.paths) {
      shared = std::min<int64_t>(shared, shared_with_leader(paths));
    }
  }
  std::erase_if(beam, [](const Candidate& candidate) { return candidate.paths.empty(); });
  settled.insert(settled.end(), leader.begin(), leader.begin() + shared);
  for (Candidate& candidate : beam) {
    for (Paths& paths : candidate.paths) {
      paths.emissions.erase(paths.emissions.begin(), paths.emissions.begin() + shared);
    }
  }
}

}  // namespace transduct::detail::decode
