#include "decode/steps.hpp"

#include <numeric>

#include "runtime/observation.hpp"

namespace transduct::detail::decode {
namespace {

/// A product of up to this many rows takes no longer than reading the weights, so a step with fewer
/// adds cells that the searches may need later.
constexpr int64_t free_rows = 8;
/// More rows than this make a product no more efficient, and only take memory.
constexpr int64_t most_rows = 128;

/// A cell to score, and the utterance whose search asked for it.
struct Cell {
  Utterance* utterance;
  Request request;
};

class Step {
 public:
  explicit Step(const Model& model) : model_(model) {}

  /// Lets a search advance, and queues the cells that it asks for. Returns false if it needs none.
  bool gather(Utterance& utterance) {
    const Requests requests =
        utterance.search->advance(utterance.frames.extent(), utterance.settled);
    for (const Request& request : requests.needed) cells_.push_back({&utterance, request});
    for (int64_t i = 0; i < std::min<int64_t>(std::ssize(requests.ahead), free_rows); ++i) {
      ahead_[i].push_back({&utterance, requests.ahead[i]});
    }
    return !requests.needed.empty();
  }

  /// Scores the queued cells and hands the scores to their searches. Spare rows go to cells
  /// `ahead`.
  void run() {
    for (std::vector<Cell>& equally_likely : ahead_) {
      for (const Cell& cell : equally_likely) {
        if (std::ssize(cells_) < free_rows) cells_.push_back(cell);
      }
      equally_likely.clear();
    }
    // `run_searches` aims at `most_rows` cells. A step is split only if it has over twice as many.
    const int64_t count = std::ssize(cells_), parts = divide_up(count, 2 * most_rows);
    for (int64_t i = 0; i < parts; ++i) {
      const std::span part(cells_.data() + count * i / parts,
                           cells_.data() + count * (i + 1) / parts);
      predict(part);
      join(part);
    }
    cells_.clear();
  }

 private:
  /// Runs the predictor for those of the cells' prefixes that have no output yet. If the predictor
  /// throws, no prefix is changed.
  void predict(std::span<const Cell> cells) {
    std::vector<Prefix*> prefixes;
    std::vector<int32_t> tokens;
    std::vector<PredictorState> states;
    for (const Cell& cell : cells) {
      Prefix* prefix = cell.request.prefix;
      if (!prefix->output.empty() || std::ranges::count(prefixes, prefix) > 0) continue;
      prefixes.push_back(prefix);
      tokens.push_back(prefix->last_token);
      states.push_back(prefix->state);
    }
    if (prefixes.empty()) return;
    const int64_t hidden = model_.joiner.hidden();
    outputs_.resize(prefixes.size() * hidden);
    model_.predictor->step(tokens, states, outputs_.data());
    for (int64_t i = 0; i < std::ssize(prefixes); ++i) {
      const float* output = &outputs_[i * hidden];
      prefixes[i]->output.assign(output, output + hidden);
      prefixes[i]->state = std::move(states[i]);
    }
  }

  /// Runs the joiner for the cells, and gives each search its scores.
  void join(std::span<const Cell> cells) {
    const Joiner& joiner = model_.joiner;
    for (int64_t i = 0; i < std::ssize(cells); ++i) {
      const auto& [utterance, request] = cells[i];
      joiner.set_row(rows_, i, utterance->frames.read(request.frame, frame_),
                     request.prefix->output.data());
    }
    joiner.run(rows_, std::ssize(cells));
    for (int64_t i = 0; i < std::ssize(cells); ++i) {
      cells[i].utterance->search->receive(cells[i].request, joiner.scores(rows_, i));
    }
  }

  const Model& model_;
  std::vector<Cell> cells_;
  std::vector<Cell> ahead_[free_rows];  // Entry i has each search's i-th cell of `Requests::ahead`.
  std::vector<float> outputs_, frame_;
  JoinerRows rows_;
};

}  // namespace

std::vector<Hypothesis> Utterance::results(int64_t count) const {
  std::vector<Hypothesis> found = search->best(count);
  for (Hypothesis& hypothesis : found) {
    hypothesis.emissions.insert(hypothesis.emissions.begin(), settled.begin(), settled.end());
    hypothesis.final_tokens = std::ssize(hypothesis.emissions);
  }
  return found;
}

void run_searches(const Model& model, int64_t beam, std::span<Utterance> utterances,
                  const std::function<void(int64_t)>& done) {
  // The longest utterances start first, so that few steps at the end serve one utterance alone.
  std::vector<int64_t> waiting(utterances.size()), running;
  std::iota(waiting.begin(), waiting.end(), 0);
  std::ranges::stable_sort(waiting, {},
                           [&](int64_t i) { return utterances[i].frames.extent().frames; });
  const int64_t most_running = divide_up(most_rows, beam);

  Step step(model);
  while (!waiting.empty() || !running.empty()) {
    stop_if_cancelled();
    while (!waiting.empty() && std::ssize(running) < most_running) {
      running.push_back(waiting.back());
      waiting.pop_back();
    }
    std::vector<int64_t> unfinished;
    for (const int64_t i : running) {
      if (step.gather(utterances[i])) {
        unfinished.push_back(i);
      } else if (done) {
        done(i);
      }
    }
    running = std::move(unfinished);
    step.run();
  }
}

}  // namespace transduct::detail::decode
