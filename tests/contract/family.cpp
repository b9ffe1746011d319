#include "contract/family.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

using transduct::Topology;

namespace {

double log_of_sum(const double* first, const double* end, const double* but = nullptr) {
  double sum = -HUGE_VAL;
  for (const double* x = first; x != end; ++x) sum = x == but ? sum : log_add(sum, *x);
  return sum;
}

}  // namespace

Family::Family(Sample sample, int symbols, int blank, transduct::RnntOptions options)
    : sample_(std::move(sample)),
      symbols_(symbols),
      tokens_(symbols - static_cast<int>(options.durations.size())),
      blank_(blank),
      width_(static_cast<int>(sample_.labels.size()) + 1),
      cells_(sample_.frames * width_),
      options_(std::move(options)),
      used_(cells_, !sample_.is_windowed),
      scores_(sample_.logits) {
  for (int cell = 0; cell < cells_; ++cell) {
    add_arcs(cell / width_, cell % width_);
    if (options_.fused_log_softmax) score_row(static_cast<std::size_t>(cell) * symbols_);
  }
  std::vector<bool> reached(cells_ + 1), finishes(cells_ + 1);
  reached[0] = finishes[cells_] = true;
  for (const Arc& arc : arcs_) reached[arc.to] = reached[arc.to] || reached[arc.from];
  for (auto arc = arcs_.rbegin(); arc != arcs_.rend(); ++arc) {
    if (!finishes[arc->to]) continue;
    finishes[arc->from] = true;
    for (const std::size_t term : arc->terms)
      used_[term / symbols_] = used_[term / symbols_] || reached[arc->from];
  }
  if (sample_.is_windowed) {
    std::erase_if(arcs_, [&](const Arc& arc) { return !reached[arc.from] || !finishes[arc.to]; });
  }
}

void Family::add_arcs(int t, int u) {
  const auto at = [&](int column, int symbol) {
    return static_cast<std::size_t>(t * width_ + column) * symbols_ + symbol;
  };
  const bool modified = options_.topology != Topology::regular;
  const auto add = [&](bool emits, std::int64_t frames, std::vector<std::size_t> terms) {
    const int column = u + (emits ? 1 : 0), frame = t + static_cast<int>(frames);
    const bool ends = frame == sample_.frames && column == width_ - 1 && (!emits || modified);
    if ((!emits && frames == 0) || (frame >= sample_.frames && !ends)) return;
    const double delay = emits ? options_.delay_penalty * ((sample_.frames - 1) / 2.0 - t) : 0;
    arcs_.push_back({t * width_ + u, ends ? cells_ : frame * width_ + column, emits,
                     std::move(terms), delay - options_.sigma});
  };
  const bool may_emit =
      u + 1 < width_ &&
      (!sample_.is_windowed || (sample_.windows[u].first <= t && t <= sample_.windows[u].second));
  int column = tokens_;
  for (const std::int64_t frames : options_.durations) {
    add(false, frames, {at(u, blank_), at(u, column)});
    if (may_emit) add(true, frames, {at(u, sample_.labels[u]), at(u, column)});
    ++column;
  }
  if (!options_.durations.empty()) return;
  add(false, 1, {at(u, blank_)});
  column = blank_;
  for (const std::int64_t frames : options_.big_blank_durations)
    add(false, frames, {at(u, --column)});
  if (!may_emit) return;
  std::vector terms{at(u, sample_.labels[u])};
  if (options_.topology == Topology::constrained) terms.push_back(at(u + 1, blank_));
  add(true, modified ? 1 : 0, terms);
}

void Family::score_row(std::size_t row) {
  double* x = &scores_[row];
  const double z = x[blank_];
  for (const auto& [first, end] : {std::pair{0, tokens_}, std::pair{tokens_, symbols_}}) {
    const double sum = log_of_sum(x + first, x + end, options_.hat ? x + blank_ : nullptr);
    for (int v = first; v < end && sum > -HUGE_VAL; ++v) x[v] -= sum;
  }
  if (!options_.hat) return;
  for (int v = 0; v < symbols_; ++v) x[v] = v == blank_ ? -log_add(0, -z) : x[v] - log_add(0, z);
}

/// From the gradient of the log-probabilities to that of the logits.
void Family::differentiate_row(std::size_t row, std::vector<double>& gradient) const {
  double* g = &gradient[row];
  const double* score = &scores_[row];
  for (const auto& [first, end] : {std::pair{0, tokens_}, std::pair{tokens_, symbols_}}) {
    double sum = 0;
    for (int v = first; v < end; ++v) sum += options_.hat && v == blank_ ? 0 : g[v];
    const double speaks = options_.hat ? -log_add(0, sample_.logits[row + blank_]) : 0;
    for (int v = first; v < end; ++v) {
      g[v] = options_.hat && v == blank_ ? g[v] * std::exp(speaks) - sum * std::exp(score[v])
                                         : g[v] - sum * std::exp(score[v] - speaks);
    }
  }
}

double Family::score(const Arc& arc) const {
  double sum = arc.bonus;
  for (const std::size_t term : arc.terms) sum += scores_[term];
  return sum;
}

Expected Family::expected() const {
  Expected result{options_.zero_infinity ? 0 : HUGE_VAL, std::vector<double>(scores_.size())};
  if (cells_ == 0) return width_ == 1 ? Expected{} : result;
  for (std::size_t i = 0; i < scores_.size(); ++i) {
    if (used_[i / symbols_] && !(sample_.logits[i] < HUGE_VAL)) result.cost = NAN;
  }
  if (std::isnan(result.cost)) {
    for (std::size_t i = 0; i < scores_.size(); ++i)
      result.gradient[i] = used_[i / symbols_] ? NAN : 0;
    return result;
  }
  std::vector<double> alpha(cells_ + 1, -HUGE_VAL), beta = alpha;
  alpha[0] = beta[cells_] = 0;
  for (const Arc& arc : arcs_) alpha[arc.to] = log_add(alpha[arc.to], alpha[arc.from] + score(arc));
  for (auto arc = arcs_.rbegin(); arc != arcs_.rend(); ++arc) {
    beta[arc->from] = log_add(beta[arc->from], score(*arc) + beta[arc->to]);
  }
  if (beta[0] == -HUGE_VAL) return result;

  result.cost = -beta[0];
  const auto is_token = [&](std::size_t i) { return static_cast<int>(i % symbols_) < tokens_; };
  for (const Arc& arc : arcs_) {
    const double posterior = std::exp(alpha[arc.from] + score(arc) + beta[arc.to] - beta[0]);
    for (const std::size_t term : arc.terms) {
      result.gradient[term] -=
          posterior * (arc.emits && is_token(term) ? 1 + options_.fastemit_lambda : 1);
    }
  }
  for (int cell = 0; cell < cells_ && options_.fused_log_softmax; ++cell) {
    if (used_[cell]) differentiate_row(static_cast<std::size_t>(cell) * symbols_, result.gradient);
  }
  for (std::size_t i = 0; i < scores_.size() && options_.clamp > 0; ++i) {
    if (is_token(i))
      result.gradient[i] = std::clamp(result.gradient[i], -options_.clamp, options_.clamp);
  }
  return result;
}

std::vector<double> Family::path_scores() const {
  std::vector<double> scores;
  const std::function<void(int, double)> follow = [&](int cell, double so_far) {
    if (cell == cells_) scores.push_back(so_far);
    for (const Arc& arc : arcs_) {
      if (arc.from == cell) follow(arc.to, so_far + score(arc));
    }
  };
  if (cells_ > 0 || width_ == 1) follow(0, 0);
  return scores;
}
