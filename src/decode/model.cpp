#include "decode/model.hpp"

#include "runtime/errors/fail.hpp"

namespace transduct::detail::decode {
namespace {

/// Checks the options too, since the joiner is the first member that a model makes.
Joiner checked_joiner(const DecoderModel& given, const DecoderOptions& options) {
  require(options.beam >= 1 && options.beam <= max_beam, "beam is ", options.beam,
          ", but must be from 1 to ", max_beam);
  require(options.max_symbols >= 1 && options.max_symbols <= max_symbols_limit, "max_symbols is ",
          options.max_symbols, ", but must be from 1 to ", max_symbols_limit);
  require(options.restart_after >= 0 && options.restart_after <= max_restart_after,
          "restart_after is ", options.restart_after, ", but must be from 0 to ",
          max_restart_after);
  if (options.weight_dtype != DType::float32 && options.weight_dtype != DType::bfloat16) {
    fail(ErrorCode::invalid_dtype, "weight_dtype is ", name_of(options.weight_dtype),
         ", but must be float32 or bfloat16");
  }
  return {given, read_weights(given.output.weight, "weight", {any_extent, any_extent}),
          options.weight_dtype};
}

}  // namespace

Model::Model(const DecoderModel& given, const DecoderOptions& options)
    : joiner(checked_joiner(given, options)),
      settings{joiner.rules(),
               options.beam,
               options.max_symbols,
               {options, joiner.rules()},  // The hotwords.
               options.restart_after} {
  const PredictorContext context{.hidden = joiner.hidden(),
                                 .tokens = joiner.rules().tokens,
                                 .blank = joiner.rules().blank,
                                 .weight_dtype = options.weight_dtype};
  predictor =
      std::visit([&](const auto& kind) { return make_predictor(kind, context); }, given.predictor);
}

std::unique_ptr<Search> Model::start_search() const {
  if (settings.restart_after > 0) return make_restarting_search(settings);
  return make_plain_search(settings);
}

}  // namespace transduct::detail::decode
