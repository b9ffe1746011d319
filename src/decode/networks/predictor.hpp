// The predictor is the network that turns the tokens so far into a vector for the joiner. Each kind
// is one file, which defines its own `make_predictor`.
#pragma once

#include "decode/networks/weights.hpp"

namespace transduct::detail::decode {

/// What a predictor must agree on with the joiner.
struct PredictorContext {
  int64_t hidden;  // H, the width of the joiner's inputs.
  int64_t tokens;  // The number of tokens. The embedding needs a row for each.
  int32_t blank;
  DType weight_dtype;
};

class Predictor {
 public:
  virtual ~Predictor() = default;
  /// Takes each `states[i]` on by `tokens[i]`, and writes row i of `outputs`, [tokens.size(), H]. A
  /// null state is the start. An old state is replaced and never changed, since other hypotheses
  /// may share it. Several threads may call this at once.
  virtual void step(std::span<const int32_t> tokens, std::span<PredictorState> states,
                    float* outputs) const = 0;
};

std::unique_ptr<Predictor> make_predictor(const LstmPredictor& given,
                                          const PredictorContext& context);
std::unique_ptr<Predictor> make_predictor(const StatelessPredictor& given,
                                          const PredictorContext& context);
std::unique_ptr<Predictor> make_predictor(const PredictorCallback& given,
                                          const PredictorContext& context);

}  // namespace transduct::detail::decode
