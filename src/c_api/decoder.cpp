#include "transduct/c/decoder.h"

#include "c_api/loss_arguments.hpp"
#include "transduct/decoder.hpp"

using namespace transduct;
using namespace transduct::detail;

struct transduct_decoder_s {
  Decoder decoder;
};

struct transduct_decoder_stream_s {
  DecoderStream stream;
};

struct transduct_hypotheses_s {
  struct Stored {
    std::vector<transduct_emission> emissions;
    double score;
    int64_t final_tokens;
  };

  explicit transduct_hypotheses_s(const std::vector<std::vector<Hypothesis>>& found) {
    for (const std::vector<Hypothesis>& hypotheses : found) {
      std::vector<Stored>& stored = utterances.emplace_back();
      for (const Hypothesis& hypothesis : hypotheses) {
        stored.push_back({{}, hypothesis.score, hypothesis.final_tokens});
        for (const auto& [frame, token, duration, confidence] : hypothesis.emissions) {
          stored.back().emissions.push_back({frame, token, duration, confidence});
        }
      }
    }
  }

  std::vector<std::vector<Stored>> utterances;
};

namespace {

HostTensor tensor_of(const transduct_host_tensor& given, const char* name) {
  return {given.data, layout_of(given.layout, name)};
}

Affine affine_of(const transduct_affine& given, const char* name) {
  return {tensor_of(given.weight, name), tensor_of(given.bias, name)};
}

LstmPredictor lstm_of(const transduct_lstm_predictor& given) {
  LstmPredictor lstm{.embedding = tensor_of(given.embedding, "embedding"),
                     .embedding_norm = affine_of(given.embedding_norm, "embedding_norm"),
                     .projection = affine_of(given.projection, "projection"),
                     .output_norm = affine_of(given.output_norm, "output_norm"),
                     .epsilon = given.epsilon};
  for (std::size_t i = 0; i < given.layer_count; ++i) {
    const auto layer = read_sized((&present(given.layers, "layers"))[i], "layer");
    lstm.layers.push_back({.input = affine_of(layer.input, "input"),
                           .recurrent = affine_of(layer.recurrent, "recurrent"),
                           .gate_norm = affine_of(layer.gate_norm, "gate_norm"),
                           .cell_norm = affine_of(layer.cell_norm, "cell_norm"),
                           .epsilon = layer.epsilon});
  }
  return lstm;
}

StatelessPredictor stateless_of(const transduct_stateless_predictor& given) {
  return {.embedding = tensor_of(given.embedding, "embedding"),
          .convolution = affine_of(given.convolution, "convolution"),
          .projection = affine_of(given.projection, "projection"),
          .zero_padding = given.zero_padding != 0};
}

PredictorCallback callback_of(const transduct_callback_predictor& given) {
  require(given.step != nullptr, "the predictor's step is null");
  return
      [given](std::span<const int32_t> tokens, std::span<PredictorState> states, float* outputs) {
        std::vector<const void*> before;
        for (const PredictorState& state : states) before.push_back(state.get());
        std::vector<void*> after(states.size());
        const bool succeeded = given.step(given.context, tokens.size(), tokens.data(),
                                          before.data(), after.data(), outputs);
        for (std::size_t i = 0; i < states.size(); ++i) {
          states[i] = PredictorState(after[i], [given](void* state) {
            if (state != nullptr && given.release != nullptr) given.release(given.context, state);
          });
        }
        if (!succeeded) fail(ErrorCode::runtime, "the predictor's step failed");
      };
}

DecoderModel decoder_model_of(const transduct_decoder_model& given) {
  DecoderModel model = model_trained_with(detail::options_of(given.loss));
  model.output = affine_of(given.output, "output");
  model.blank = given.blank;
  model.activation = static_cast<Activation>(given.activation);
  model.negative_slope = given.negative_slope;
  const int kinds = (given.lstm ? 1 : 0) + (given.stateless ? 1 : 0) + (given.callback ? 1 : 0);
  require(kinds == 1, "the model must have exactly one of lstm, stateless and callback");
  if (given.lstm) model.predictor = lstm_of(read_sized(given.lstm, "lstm"));
  if (given.stateless) model.predictor = stateless_of(read_sized(given.stateless, "stateless"));
  if (given.callback) model.predictor = callback_of(read_sized(given.callback, "callback"));
  return model;
}

std::vector<std::vector<int64_t>> hotwords_of(const transduct_decoder_options& given) {
  std::vector<std::vector<int64_t>> phrases;
  if (given.hotword_count == 0) return phrases;
  require(given.hotword_count <= max_hotwords, "hotword_count is ", given.hotword_count,
          "; the limit is ", max_hotwords);
  const int64_t* tokens = &present(given.hotword_tokens, "hotword_tokens");
  const int64_t* lengths = &present(given.hotword_lengths, "hotword_lengths");
  for (std::size_t i = 0; i < given.hotword_count; ++i) {
    require(lengths[i] >= 1 && lengths[i] <= max_hotword_tokens, "hotword_lengths[", i, "] is ",
            lengths[i], ", but must be from 1 to ", max_hotword_tokens);
    phrases.emplace_back(tokens, tokens + lengths[i]);
    tokens += lengths[i];
  }
  return phrases;
}

DecoderOptions decoder_options_of(const transduct_decoder_options* options) {
  DecoderOptions result;
  if (options == nullptr) return result;
  const auto given = read_sized(options, "options");
  for_each_decoder_option([&]<class Field>(const char* name, auto option, Field field) {
    if constexpr (std::is_same_v<Field, Phrases>) {
      result.*option = hotwords_of(given);
    } else {
      read_field(result.*option, given, field, name);
    }
  });
  return result;
}

}  // namespace

transduct_status transduct_decoder_create(const transduct_decoder_model* model,
                                          const transduct_decoder_options* options,
                                          const transduct_observer* observer,
                                          transduct_decoder* decoder) {
  return guarded([&] {
    auto& result = present(decoder, "decoder");
    result = new transduct_decoder_s{Decoder(decoder_model_of(read_sized(model, "model")),
                                             decoder_options_of(options), observer_of(observer))};
  });
}

void transduct_decoder_destroy(transduct_decoder decoder) { delete decoder; }

transduct_status transduct_decode(transduct_decoder decoder,
                                  const transduct_host_tensor* encoder_out, const int64_t* lengths,
                                  const transduct_observer* observer, transduct_hypotheses* found) {
  return guarded([&] {
    auto& result = present(found, "found");
    const HostTensor tensor = tensor_of(present(encoder_out, "encoder_out"), "encoder_out");
    const int64_t count = lengths ? std::max<int64_t>(encoder_out->layout.shape[0], 0) : 0;
    result = new transduct_hypotheses_s(
        present(decoder, "decoder")
            .decoder.decode(tensor, std::span(lengths, count), observer_of(observer)));
  });
}

transduct_status transduct_align(transduct_decoder decoder,
                                 const transduct_host_tensor* encoder_out, const int64_t* tokens,
                                 size_t count, const transduct_observer* observer,
                                 transduct_hypotheses* found) {
  return guarded([&] {
    auto& result = present(found, "found");
    require(count <= max_aligned_tokens, "count is ", count, "; the limit is ", max_aligned_tokens);
    require(tokens != nullptr || count == 0, "tokens is null");
    const HostTensor tensor = tensor_of(present(encoder_out, "encoder_out"), "encoder_out");
    const std::vector best{
        present(decoder, "decoder")
            .decoder.align(tensor, std::span(tokens, count), observer_of(observer))};
    result = new transduct_hypotheses_s(std::vector(1, best));
  });
}

transduct_status transduct_decoder_stream_create(transduct_decoder decoder,
                                                 transduct_decoder_stream* stream) {
  return guarded([&] {
    auto& result = present(stream, "stream");
    result = new transduct_decoder_stream_s{present(decoder, "decoder").decoder.stream()};
  });
}

void transduct_decoder_stream_destroy(transduct_decoder_stream stream) { delete stream; }

transduct_status transduct_decoder_stream_push(transduct_decoder_stream stream,
                                               const transduct_host_tensor* frames,
                                               const transduct_observer* observer) {
  return guarded([&] {
    const HostTensor tensor = tensor_of(present(frames, "frames"), "frames");
    present(stream, "stream").stream.push(tensor, observer_of(observer));
  });
}

transduct_status transduct_decoder_stream_partial(transduct_decoder_stream stream, int64_t skipped,
                                                  transduct_hypotheses* found) {
  return guarded([&] {
    auto& result = present(found, "found");
    const std::vector<Hypothesis> best{present(stream, "stream").stream.partial(skipped)};
    result = new transduct_hypotheses_s(std::vector(1, best));
  });
}

transduct_status transduct_decoder_stream_finish(transduct_decoder_stream stream,
                                                 const transduct_observer* observer,
                                                 transduct_hypotheses* found) {
  return guarded([&] {
    auto& result = present(found, "found");
    const auto hypotheses = present(stream, "stream").stream.finish(observer_of(observer));
    result = new transduct_hypotheses_s(std::vector(1, hypotheses));
  });
}

size_t transduct_hypotheses_count(transduct_hypotheses found, size_t utterance) {
  return found && utterance < found->utterances.size() ? found->utterances[utterance].size() : 0;
}

transduct_status transduct_hypotheses_read(transduct_hypotheses found, size_t utterance,
                                           size_t rank, transduct_hypothesis* hypothesis) {
  return guarded([&] {
    require(rank < transduct_hypotheses_count(found, utterance), "utterance ", utterance,
            " has no hypothesis ", rank);
    const auto& stored = found->utterances[utterance][rank];
    write_sized(hypothesis,
                {.size = 0,
                 .emissions = stored.emissions.data(),
                 .count = stored.emissions.size(),
                 .score = stored.score,
                 .final_tokens = stored.final_tokens},
                "hypothesis");
  });
}

void transduct_hypotheses_destroy(transduct_hypotheses found) { delete found; }
