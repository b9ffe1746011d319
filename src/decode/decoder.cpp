// `Decoder`, and its decoding of a whole batch. Streams are in stream.cpp, and alignment is in
// align/.
#include "transduct/decoder.hpp"

#include "decode/steps.hpp"
#include "runtime/errors/fail.hpp"
#include "runtime/observation.hpp"

namespace transduct {

Decoder::Decoder(const DecoderModel& model, const DecoderOptions& options,
                 const Observer& observer) {
  const detail::Observation observation(observer);
  const detail::Stage stage("transduct::pack_decoder");
  model_ = std::make_shared<const detail::decode::Model>(model, options);
}

std::vector<std::vector<Hypothesis>> Decoder::decode(const HostTensor& encoder_out,
                                                     std::span<const std::int64_t> lengths,
                                                     const Observer& observer) const {
  using namespace detail;
  using namespace detail::decode;
  const Observation observation(observer);
  const Stage stage("transduct::decode");
  const int64_t hidden = model_->joiner.hidden();
  const Operand tensor =
      checked_operand(encoder_out, "encoder_out", {any_extent, any_extent, hidden});
  const int64_t batch = encoder_out.layout.shape[0], frames = encoder_out.layout.shape[1];
  require(lengths.empty() || std::ssize(lengths) == batch, "lengths has ", lengths.size(),
          " entries, but encoder_out has ", batch, " utterances");

  std::vector<Utterance> utterances;
  for (int64_t b = 0; b < batch; ++b) {
    const int64_t length = lengths.empty() ? frames : lengths[b];
    require(length >= 0 && length <= frames, "lengths[", b, "] is ", length,
            ", but must be from 0 to the ", frames, " frames of encoder_out");
    utterances.push_back({Frames(hidden), model_->start_search()});
    utterances.back().frames.borrow(tensor, b, length, "encoder_out[" + std::to_string(b) + "]");
    utterances.back().frames.end();
  }
  std::vector<std::vector<Hypothesis>> found(batch);
  run_searches(*model_, model_->settings.beam, utterances, [&](int64_t b) {
    found[b] = utterances[b].results(model_->settings.beam);
    utterances[b].search.reset();  // Frees the predictor's states, which are most of the memory.
  });
  return found;
}

DecoderStream Decoder::stream() const { return DecoderStream(model_); }

}  // namespace transduct
