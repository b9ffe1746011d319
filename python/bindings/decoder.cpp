#include "transduct/decoder.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "gil.hpp"
#include "loss_call.hpp"
#include "loss_options.hpp"

namespace transduct::python {
namespace {

// The package describes a model by nested dicts, with the C++ fields' names and a View or None for
// each tensor. Those dicts keep the tensors alive during the call.

HostTensor host_tensor_of(nb::handle view) {
  if (view.is_none()) return {};
  const auto& given = nb::cast<const View&>(view);
  return {given.address, given.layout};
}

Affine affine_from(nb::handle pair) {
  return {host_tensor_of(pair["weight"]), host_tensor_of(pair["bias"])};
}

LstmPredictor lstm_from(nb::handle given) {
  LstmPredictor lstm{.embedding = host_tensor_of(given["embedding"]),
                     .embedding_norm = affine_from(given["embedding_norm"]),
                     .projection = affine_from(given["projection"]),
                     .output_norm = affine_from(given["output_norm"]),
                     .epsilon = nb::cast<double>(given["epsilon"])};
  for (const nb::handle layer : nb::cast<nb::list>(given["layers"])) {
    lstm.layers.push_back({.input = affine_from(layer["input"]),
                           .recurrent = affine_from(layer["recurrent"]),
                           .gate_norm = affine_from(layer["gate_norm"]),
                           .cell_norm = affine_from(layer["cell_norm"]),
                           .epsilon = nb::cast<double>(layer["epsilon"])});
  }
  return lstm;
}

StatelessPredictor stateless_from(nb::handle given) {
  return {.embedding = host_tensor_of(given["embedding"]),
          .convolution = affine_from(given["convolution"]),
          .projection = affine_from(given["projection"]),
          .zero_padding = nb::cast<bool>(given["zero_padding"])};
}

/// `step(tokens, states)` returns checked outputs and a list of states. The package keeps it alive,
/// because the garbage collector could not see a reference that was held here.
PredictorCallback callback_from(nb::handle step) {
  return [step](std::span<const int32_t> tokens, std::span<PredictorState> states, float* outputs) {
    const GilHeld held;
    nb::list token_list, state_list;
    for (std::size_t i = 0; i < tokens.size(); ++i) {
      token_list.append(tokens[i]);
      state_list.append(nb::handle(states[i] ? static_cast<PyObject*>(states[i].get()) : Py_None));
    }
    const nb::object result = step(token_list, state_list);
    const auto rows = nb::cast<nb::ndarray<const float, nb::c_contig, nb::device::cpu>>(result[0]);
    std::copy_n(rows.data(), rows.size(), outputs);
    for (std::size_t i = 0; i < tokens.size(); ++i) {
      nb::object state = result[1][i];
      states[i] = PredictorState(state.release().ptr(), [](PyObject* object) {
        const GilHeld held_to_free;
        Py_DECREF(object);
      });
    }
  };
}

DecoderModel decoder_model_from(const nb::dict& given) {
  DecoderModel model = detail::model_trained_with(loss_options_of(given));
  model.output = affine_from(given["output"]);
  model.blank = blank_of(given);
  read_option(model.activation, given, "activation");
  read_option(model.negative_slope, given, "negative_slope");
  const auto kind = nb::cast<std::string>(given["predictor_kind"]);
  const nb::object predictor = given["predictor"];
  if (kind == "lstm") model.predictor = lstm_from(predictor);
  if (kind == "stateless") model.predictor = stateless_from(predictor);
  if (kind == "callback") model.predictor = callback_from(predictor);
  return model;
}

/// The fields of the package's Hypothesis, by name.
nb::dict fields_of(const Hypothesis& hypothesis) {
  nb::list tokens, frames, durations, confidences;
  for (const Emission& emission : hypothesis.emissions) {
    tokens.append(emission.token);
    frames.append(emission.frame);
    durations.append(emission.duration);
    confidences.append(emission.confidence);
  }
  nb::dict fields;
  fields["tokens"] = tokens;
  fields["frames"] = frames;
  fields["durations"] = durations;
  fields["confidences"] = confidences;
  fields["score"] = hypothesis.score;
  fields["final"] = hypothesis.final_tokens;
  return fields;
}

template <class Item>
nb::list fields_of(const std::vector<Item>& items) {
  nb::list all;
  for (const Item& item : items) all.append(fields_of(item));
  return all;
}

/// Runs `work(observer)` as a long call, on the right threads.
template <class Work>
void run_decoding(const Execution& execution, const Work& work) {
  run_long_call(execution.stage_range, [&](const Observer& observer) {
    const auto threads = execution.use_threads();
    work(observer);
  });
}

}  // namespace

void bind_decoder(nb::module_& module) {
  module.attr("max_beam") = max_beam;
  module.attr("max_hotwords") = max_hotwords;
  module.attr("max_hotword_tokens") = max_hotword_tokens;

  nb::class_<DecoderStream>(module, "DecoderStream")
      .def("push",
           [](DecoderStream& stream, const View& frames, const Execution& execution) {
             run_decoding(execution, [&](const Observer& observer) {
               stream.push({frames.address, frames.layout}, observer);
             });
           })
      .def("partial", [](const DecoderStream& stream,
                         int64_t skipped) { return fields_of(stream.partial(skipped)); })
      .def("finish",
           [](DecoderStream& stream, const Execution& execution) {
             std::vector<Hypothesis> found;
             run_decoding(execution,
                          [&](const Observer& observer) { found = stream.finish(observer); });
             return fields_of(found);
           })
      .def_prop_ro("frames", &DecoderStream::frames);

  nb::class_<Decoder>(module, "Decoder")
      .def("__init__",
           [](Decoder* self, const nb::dict& model, const nb::dict& options,
              const Execution& execution) {
             const DecoderModel networks = decoder_model_from(model);
             const DecoderOptions settings = decoder_options_from(options);
             std::unique_ptr<Decoder> made;
             run_decoding(execution, [&](const Observer& observer) {
               made = std::make_unique<Decoder>(networks, settings, observer);
             });
             new (self) Decoder(std::move(*made));
           })
      .def("decode",
           [](const Decoder& decoder, const View& encoder_out, const std::vector<int64_t>& lengths,
              const Execution& execution) {
             std::vector<std::vector<Hypothesis>> found;
             run_decoding(execution, [&](const Observer& observer) {
               found = decoder.decode({encoder_out.address, encoder_out.layout}, lengths, observer);
             });
             return fields_of(found);
           })
      .def("align",
           [](const Decoder& decoder, const View& encoder_out, const std::vector<int64_t>& tokens,
              const Execution& execution) {
             Hypothesis found;
             run_decoding(execution, [&](const Observer& observer) {
               found = decoder.align({encoder_out.address, encoder_out.layout}, tokens, observer);
             });
             return fields_of(found);
           })
      .def("stream", &Decoder::stream);
}

}  // namespace transduct::python
