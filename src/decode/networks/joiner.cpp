#include "decode/networks/joiner.hpp"

#include "decode/cpu/kernels.hpp"
#include "kernels/cpu/float_mode.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::decode {
namespace {

void grow(std::vector<float>& buffer, int64_t size) {
  if (std::ssize(buffer) < size) buffer.resize(size);
}

/// The log of the sum of exp(logit), or NaN if a logit is NaN or +inf.
double log_sum_of(std::span<const float> logits) {
  double total = -infinity;
  for (const float logit : logits) {
    if (!(logit < infinity)) return not_a_number;
    total = log_sum(total, logit);
  }
  return total;
}

/// The index of the greatest value, or of the first of several that tie.
int64_t first_greatest(std::span<const float> values) {
  return std::ranges::max_element(values) - values.begin();
}

}  // namespace

Label Scores::best_label() const {
  const int64_t start = first_greatest({strip_maxima, strip_maxima + strips}) * strip_width;
  return label(start + first_greatest({logits + start, logits + start + strip_width}));
}

Joiner::Joiner(const DecoderModel& model, const Weights& weight, DType weight_dtype)
    : rules_(model, weight.rows),
      activation_(model.activation),
      negative_slope_(static_cast<float>(model.negative_slope)),
      hidden_(weight.columns),
      strip_width_(cpu::chosen_decode_kernels().strip_width),
      label_strips_(divide_up(rules_.tokens, strip_width_)),
      output_(rearranged(model, weight, weight_dtype)) {
  require(activation_ >= Activation::tanh && activation_ <= Activation::identity, "activation is ",
          static_cast<int>(activation_), ", which names none");
  require(std::isfinite(negative_slope_), "negative_slope is ", model.negative_slope,
          ", but must be finite");
}

Joiner::Joiner(const Joiner& whole, int64_t label_strips, Linear output)
    : rules_(whole.rules_),
      activation_(whole.activation_),
      negative_slope_(whole.negative_slope_),
      hidden_(whole.hidden_),
      strip_width_(whole.strip_width_),
      label_strips_(label_strips),
      output_(std::move(output)) {}

Joiner Joiner::restricted_to(std::span<const int32_t> labels) const {
  const int64_t strips = std::max<int64_t>(divide_up(std::ssize(labels), strip_width_), 1);
  std::vector<int64_t> outputs(labels.begin(), labels.end());
  outputs.resize(strips * strip_width_, Linear::no_output);
  for (int64_t i = 0; i < rules_.blanks() + rules_.durations(); ++i) {
    outputs.push_back(label_strips_ * strip_width_ + i);
  }
  return {*this, strips, Linear(output_, outputs)};
}

Linear Joiner::rearranged(const DecoderModel& model, const Weights& weight, DType dtype) const {
  const std::vector<float> bias = read_output_bias(model.output, weight.rows);
  const int64_t blanks_at = label_strips_ * strip_width_;
  const int64_t durations_at = blanks_at + rules_.blanks();
  Weights moved{durations_at + rules_.durations(), hidden_};
  moved.values.resize(moved.rows * hidden_);
  std::vector<float> moved_bias(moved.rows, static_cast<float>(-infinity));
  for (int64_t row = 0; row < weight.rows; ++row) {
    int64_t place = row;
    if (row >= rules_.tokens) {
      place = durations_at + row - rules_.tokens;
    } else if (!rules_.is_label(row)) {
      place = blanks_at + rules_.blank - row;
    }
    std::copy_n(weight.row(row), hidden_, moved.row(place));
    moved_bias[place] = bias[row];
  }
  return {moved, std::move(moved_bias), dtype};
}

void Joiner::set_row(JoinerRows& rows, int64_t i, const float* frame,
                     const float* predicted) const {
  const cpu::FloatMode mode;
  grow(rows.activations, (i + 1) * hidden_);
  cpu::chosen_decode_kernels().activate_sum(activation_, negative_slope_, frame, predicted, hidden_,
                                            &rows.activations[i * hidden_]);
}

void Joiner::run(JoinerRows& rows, int64_t count) const {
  grow(rows.logits, count * output_.stride());
  grow(rows.maxima, count * output_.strips());
  grow(rows.sums, count * output_.strips());
  output_.apply(rows.activations.data(), count, rows.logits.data(), rows.maxima.data(),
                rows.sums.data());
}

Scores Joiner::scores(const JoinerRows& rows, int64_t i) const {
  const cpu::FloatMode mode;
  Scores scores{};
  scores.logits = &rows.logits[i * output_.stride()];
  scores.strip_maxima = &rows.maxima[i * output_.strips()];
  scores.strips = label_strips_;
  scores.strip_width = strip_width_;
  const std::span blanks(scores.logits + label_strips_ * strip_width_, rules_.blanks());
  const std::span durations(blanks.data() + blanks.size(), rules_.durations());

  const double labels_total = cpu::chosen_decode_kernels().log_total(
      scores.strip_maxima, &rows.sums[i * output_.strips()], label_strips_);
  const double blanks_total = log_sum_of(blanks);
  const double durations_total = durations.empty() ? 0 : log_sum_of(durations);
  // HAT gives blank the probability sigmoid(logit). That is a softmax over blank's logit and a
  // logit of 0, which stands for all labels together.
  const double total = log_sum(blanks_total, rules_.variant.hat ? 0 : labels_total);
  require(
      labels_total < infinity && blanks_total < infinity && std::isfinite(total + durations_total),
      "the joiner's logits are not finite: encoder_out or the weights are too large");
  // Under HAT the labels share what blank leaves, by a softmax of their own.
  const bool has_labels = labels_total > -infinity;
  scores.label_offset = rules_.variant.hat && has_labels ? -total - labels_total : -total;
  const int64_t best = first_greatest(blanks);
  scores.best_blank = {static_cast<int32_t>(rules_.blank - best), blanks[best] - total};

  const auto of_duration = [&](ArcKind arc) {
    return durations.empty() ? 0 : durations[arc.logit] - durations_total;
  };
  scores.arcs.blanks.reserve(rules_.blank_arcs.size());
  scores.arcs.labels.reserve(rules_.label_arcs.size());
  for (const ArcKind arc : rules_.blank_arcs) {
    // TDT has one blank. Otherwise `arc.logit` is -1 for the ordinary blank, and j for big blank j.
    const float logit = blanks[durations.empty() ? 1 + arc.logit : 0];
    scores.arcs.blanks.push_back({arc.duration, of_duration(arc) + (logit - total)});
  }
  for (const ArcKind arc : rules_.label_arcs) {
    scores.arcs.labels.push_back({arc.duration, of_duration(arc)});
  }
  scores.likeliest_duration =
      rules_.label_arcs[durations.empty() ? 0 : first_greatest(durations)].duration;
  return scores;
}

}  // namespace transduct::detail::decode
