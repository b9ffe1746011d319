// The stateless predictor: a convolution over the embeddings of the last few tokens, a ReLU and a
// projection. A state is the *history* of those tokens, the oldest first. The convolution is
// linear, so what each token adds from each place in the history is tabulated, and a step only sums
// rows.
#include "decode/networks/projection.hpp"
#include "kernels/cpu/tasks.hpp"

namespace transduct::detail::decode {
namespace {

/// Stands in a history before the first token, if the model pads with embeddings of zero.
constexpr int32_t no_token = -1;

class Stateless final : public Predictor {
 public:
  Stateless(const StatelessPredictor& given, const PredictorContext& context)
      : table_(read_embedding(given.embedding, context)), bias_(table_.columns) {
    if (is_present(given.convolution)) tabulate(given.convolution);
    projection_ = std::make_unique<Projection>(given.projection, std::ssize(bias_), context);
    start_.assign(table_.columns / bias_.size(), given.zero_padding ? no_token : context.blank);
  }

  void step(std::span<const int32_t> tokens, std::span<PredictorState> states,
            float* outputs) const override {
    const cpu::FloatMode mode;
    const int64_t rows = std::ssize(tokens), channels = std::ssize(bias_);
    std::vector<float> features(rows * channels);
    for (int64_t i = 0; i < rows; ++i) {
      auto history =
          std::make_shared<History>(states[i] ? *static_cast<History*>(states[i].get()) : start_);
      history->erase(history->begin());
      history->push_back(tokens[i]);
      float* row = &features[i * channels];
      std::ranges::copy(bias_, row);
      for (int64_t place = 0; place < std::ssize(*history); ++place) {
        if ((*history)[place] == no_token) continue;
        const float* term = table_.row((*history)[place]) + place * channels;
        std::transform(row, row + channels, term, row, std::plus<>());
      }
      std::transform(row, row + channels, row, [](float x) { return std::max(x, 0.0F); });
      states[i] = std::move(history);
    }
    projection_->apply(features.data(), rows, outputs);
  }

 private:
  using History = std::vector<int32_t>;

  /// `table_` holds the embedding at first. This replaces it with the embedding's products by the
  /// convolution's weights for each place in the history. Without a convolution the embedding
  /// stays, and a history is one token.
  void tabulate(const Affine& convolution) {
    // The kernel is [channels, group_inputs, places], as the weight of a grouped Conv1d is.
    const Weights kernel = read_weights(convolution.weight, "convolution.weight",
                                        {any_extent, any_extent, any_extent});
    const Weights embedding = std::move(table_);
    const int64_t channels = kernel.rows, group_inputs = convolution.weight.layout.shape[1];
    const int64_t places = kernel.columns / group_inputs, groups = embedding.columns / group_inputs;
    require(groups * group_inputs == embedding.columns && channels % groups == 0,
            "convolution.weight has shape [", channels, ", ", group_inputs, ", ", places,
            "], which does not split the embedding's ", embedding.columns, " columns into groups");
    bias_ = read_bias(convolution, "convolution.", channels);
    table_ = {embedding.rows, places * channels,
              std::vector<float>(embedding.rows * places * channels)};
    cpu::run_in_parts(embedding.rows, std::ssize(kernel.values), [&](int64_t first, int64_t end) {
      for (int64_t token = first; token < end; ++token) {
        for (int64_t channel = 0; channel < channels; ++channel) {
          const float* in = embedding.row(token) + channel / (channels / groups) * group_inputs;
          for (int64_t place = 0; place < places; ++place) {
            const float* taps = kernel.row(channel) + place;
            float sum = 0;
            for (int64_t k = 0; k < group_inputs; ++k) sum += in[k] * taps[k * places];
            table_.row(token)[place * channels + channel] = sum;
          }
        }
      }
    });
  }

  Weights table_;  // [tokens, places, channels]: what a token adds from each place in the history.
  std::vector<float> bias_;  // [channels]. It is all zeros if there is no convolution.
  std::unique_ptr<Projection> projection_;
  History start_;  // The history of a null state, with one entry for each place.
};

}  // namespace

std::unique_ptr<Predictor> make_predictor(const StatelessPredictor& given,
                                          const PredictorContext& context) {
  return std::make_unique<Stateless>(given, context);
}

}  // namespace transduct::detail::decode
