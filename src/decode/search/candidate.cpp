#include "decode/search/candidate.hpp"

#include "decode/search/top_scores.hpp"

namespace transduct::detail::decode {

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

void Candidate::add(const Paths& from, Arc arc, const Label* label) {
  const double step = arc.score + (label ? label->score : 0);
  if (step == -infinity) return;
  const int64_t frame = from.frame + arc.duration;
  if (!waits_at(frame)) {
    paths.push_back({frame, arc.duration == 0 ? from.symbols + 1 : 0, -infinity, -infinity, {}});
  }
  Paths& merged = *std::ranges::find(paths, frame, &Paths::frame);
  merged.score = log_sum(merged.score, from.score + step);
  if (from.best_score + step <= merged.best_score) return;
  merged.best_score = from.best_score + step;
  merged.emissions.reserve(from.emissions.size() + 1);
  merged.emissions = from.emissions;
  if (label == nullptr) return;
  const auto confidence = static_cast<float>(std::exp(label->score));
  merged.emissions.push_back({from.frame, label->token, arc.duration, confidence});
}

std::vector<Label> leading_labels(const Scores& scores, const Match& match,
                                  const Hotwords& hotwords, int64_t count) {
  const Label likeliest = scores.best_label();
  TopScores<Label> others(count);
  const auto offer = [&](Label label, const Match& after) {
    if (label.token != likeliest.token) others.offer(label.score + hotwords.promised(after), label);
  };
  // The few labels that can keep a large boost go first. The rest can gain little, so most of them
  // are ruled out by their score alone.
  for (const int32_t token : hotwords.continuations(match)) {
    offer(scores.label(token), hotwords.after(match, token));
  }
  const double greatest_boost = hotwords.most_after_others(match);
  double floor = others.floor() - greatest_boost;
  scores.for_labels_above(floor, [&](Label label) {
    const Match after = hotwords.after(match, label.token);
    if (!hotwords.continues(after)) offer(label, after);
    floor = others.floor() - greatest_boost;
  });
  std::vector<Label> labels;
  if (likeliest.score > -infinity) labels.push_back(likeliest);
  for (const auto& entry : std::move(others).sorted()) labels.push_back(entry.item);
  return labels;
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
