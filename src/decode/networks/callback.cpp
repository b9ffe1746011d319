// A predictor that the caller computes.
#include "decode/networks/predictor.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::decode {
namespace {

class Callback final : public Predictor {
 public:
  Callback(PredictorCallback callback, int64_t hidden)
      : callback_(std::move(callback)), hidden_(hidden) {}

  void step(std::span<const int32_t> tokens, std::span<PredictorState> states,
            float* outputs) const override {
    callback_(tokens, states, outputs);
    require(all_finite(outputs, std::ssize(tokens) * hidden_),
            "the predictor's outputs hold NaN or infinity");
  }

 private:
  PredictorCallback callback_;
  int64_t hidden_;
};

}  // namespace

std::unique_ptr<Predictor> make_predictor(const PredictorCallback& given,
                                          const PredictorContext& context) {
  require(given != nullptr, "the predictor's callback is null");
  return std::make_unique<Callback>(given, context.hidden);
}

}  // namespace transduct::detail::decode
