// The stacked LSTM predictor. A state is one array of floats: for each layer, its output and then
// its cell. The first layer's input is a token's embedding, so its product with the input weight is
// computed once for every token, and a step only looks it up.
#include "decode/cpu/kernels.hpp"
#include "decode/networks/projection.hpp"
#include "kernels/cpu/float_mode.hpp"

namespace transduct::detail::decode {
namespace {

constexpr int64_t gates_per_unit = 4;

/// The matrix whose rows are those of `a`, each followed by the same row of `b`.
Weights side_by_side(const Weights& a, const Weights& b) {
  Weights both{a.rows, a.columns + b.columns};
  both.values.resize(both.rows * both.columns);
  for (int64_t i = 0; i < both.rows; ++i) {
    std::copy_n(a.row(i), a.columns, both.row(i));
    std::copy_n(b.row(i), b.columns, both.row(i) + a.columns);
  }
  return both;
}

class Lstm final : public Predictor {
 public:
  Lstm(const LstmPredictor& given, const PredictorContext& context)
      : hidden_(context.hidden),
        output_norm_(given.output_norm, "output_norm", hidden_, given.epsilon) {
    require(!given.layers.empty(), "the LSTM predictor has no layers");
    Weights embedding = read_embedding(given.embedding, context);
    const LayerNorm norm(given.embedding_norm, "embedding_norm", embedding.columns, given.epsilon);
    for (int64_t token = 0; token < embedding.rows; ++token) norm.apply(embedding.row(token));
    for (const LstmLayer& layer : given.layers) add_layer(layer, embedding, context.weight_dtype);
    projection_ = std::make_unique<Projection>(given.projection, layers_.back().units, context);
    start_.resize(state_size_);
  }

  void step(std::span<const int32_t> tokens, std::span<PredictorState> states,
            float* outputs) const override {
    const cpu::FloatMode mode;
    const cpu::DecodeKernels& kernels = cpu::chosen_decode_kernels();
    const int64_t rows = std::ssize(tokens);
    std::vector<std::shared_ptr<float[]>> next(rows);
    for (auto& state : next) state.reset(new float[state_size_]);
    const auto old = [&](int64_t i) {
      return states[i] ? static_cast<const float*>(states[i].get()) : start_.data();
    };

    std::vector<float> below, in, all_gates;  // `below` is the output of the layer below.
    for (const Layer& layer : layers_) {
      const int64_t units = layer.units, depth = layer.inputs + units;
      const int64_t output_at = layer.state_offset, cell_at = output_at + units;
      in.resize(rows * depth);
      for (int64_t i = 0; i < rows; ++i) {
        std::copy_n(below.data() + i * layer.inputs, layer.inputs, &in[i * depth]);
        std::copy_n(old(i) + output_at, units, &in[i * depth + layer.inputs]);
      }
      all_gates.resize(rows * layer.gates.stride());
      layer.gates.apply(in.data(), rows, all_gates.data());
      below.resize(rows * units);
      for (int64_t i = 0; i < rows; ++i) {
        float* gates = &all_gates[i * layer.gates.stride()];
        if (layer.inputs == 0) {
          const float* share = &token_gates_[tokens[i] * layer.gates.stride()];
          std::transform(gates, gates + gates_per_unit * units, share, gates, std::plus<>());
        }
        float *output = next[i].get() + output_at, *cell = next[i].get() + cell_at;
        layer.gate_norm.apply(gates);
        kernels.lstm_cell(gates, old(i) + cell_at, units, cell);
        layer.cell_norm.apply(cell);
        kernels.lstm_output(gates, cell, units, output);
        std::copy_n(output, units, &below[i * units]);
      }
    }
    projection_->apply(below.data(), rows, outputs);
    for (int64_t i = 0; i < rows; ++i) output_norm_.apply(outputs + i * hidden_);
    std::ranges::move(next, states.begin());
  }

 private:
  struct Layer {
    int64_t inputs;  // 0 in the first layer, whose input's product is in `token_gates_`.
    int64_t units, state_offset;
    Linear gates;  // Multiplies the input and the layer's previous output, side by side.
    LayerNorm gate_norm, cell_norm;
  };

  void add_layer(const LstmLayer& given, const Weights& embedding, DType dtype) {
    const std::string name = "layers[" + std::to_string(layers_.size()) + "].";
    Weights weight =
        read_weights(given.recurrent.weight, name + "recurrent.weight", {any_extent, any_extent});
    const int64_t units = weight.columns, gates = gates_per_unit * units;
    require(weight.rows == gates, name, "recurrent.weight has shape [", weight.rows, ", ", units,
            "], but must be [4 N, N]");
    const bool is_first = layers_.empty();
    const int64_t inputs = is_first ? embedding.columns : layers_.back().units;
    const Weights input = read_weights(given.input.weight, name + "input.weight", {gates, inputs});
    const std::vector<float> input_bias = read_bias(given.input, name + "input.", gates);
    std::vector<float> bias = read_bias(given.recurrent, name + "recurrent.", gates);
    if (is_first) {
      const Linear product(input, input_bias, DType::float32);
      token_gates_.reset(new float[embedding.rows * product.stride()]);
      product.apply(embedding.row(0), embedding.rows, token_gates_.get());
    } else {
      weight = side_by_side(input, weight);
      std::ranges::transform(bias, input_bias, bias.begin(), std::plus<>());
    }
    layers_.push_back({is_first ? 0 : inputs, units, state_size_, Linear(weight, bias, dtype),
                       LayerNorm(given.gate_norm, name + "gate_norm", gates, given.epsilon),
                       LayerNorm(given.cell_norm, name + "cell_norm", units, given.epsilon)});
    state_size_ += 2 * units;
  }

  int64_t hidden_, state_size_ = 0;
  std::unique_ptr<float[]> token_gates_;  // [tokens, the first layer's stride]
  std::vector<Layer> layers_;
  std::unique_ptr<Projection> projection_;
  LayerNorm output_norm_;
  std::vector<float> start_;  // Zeros, which a null state stands for.
};

}  // namespace

std::unique_ptr<Predictor> make_predictor(const LstmPredictor& given,
                                          const PredictorContext& context) {
  return std::make_unique<Lstm>(given, context);
}

}  // namespace transduct::detail::decode
