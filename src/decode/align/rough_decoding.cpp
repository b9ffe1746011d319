// The recording is cut into pieces that are decoded like a batch, so they share each pass over the
// weights. A model may answer whole sentences with blanks, above all when a piece starts in the
// middle of one. So the stretches in which it heard nothing are decoded again, with a penalty on
// blank.
#include "decode/align/rough_decoding.hpp"

#include "decode/steps.hpp"

namespace transduct::detail::decode {
namespace {

struct Stretch {
  int64_t first, end;
};

/// Decodes the stretches greedily, and adds their tokens to `heard`, which stays in order of
/// frames.
void decode_stretches(const Model& model, const Operand& encoder_out,
                      const std::vector<Stretch>& stretches, double blank_penalty,
                      std::vector<Emission>& heard) {
  constexpr int64_t piece_frames = 256;  // From 10 to 20 s, which is what models are trained on.
  constexpr int64_t most_symbols = 10;
  const SearchSettings settings{.rules = model.joiner.rules(),
                                .beam = 1,
                                .max_symbols = most_symbols,
                                .hotwords = {{}, model.joiner.rules()},
                                .blank_penalty = blank_penalty};
  Operand from_any_frame = encoder_out;  // A view whose matrix b starts at frame b.
  from_any_frame.batch_stride = encoder_out.row_stride;

  std::vector<Utterance> pieces;
  std::vector<int64_t> starts;
  for (const auto& [first, end] : stretches) {
    const int64_t length = end - first, count = std::max<int64_t>(length / piece_frames, 1);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t start = first + length * i / count, next = first + length * (i + 1) / count;
      starts.push_back(start);
      pieces.push_back({Frames(model.joiner.hidden()), make_greedy_search(settings)});
      pieces.back().frames.borrow(from_any_frame, start, next - start, "encoder_out");
      pieces.back().frames.end();
    }
  }
  run_searches(model, settings.beam, pieces, [&](int64_t i) {
    for (Emission emission : pieces[i].settled) {
      emission.frame += starts[i];
      heard.push_back(emission);
    }
    pieces[i].search.reset();
  });
  std::ranges::stable_sort(heard, {}, &Emission::frame);
}

/// The long stretches of frames in which no token was heard.
std::vector<Stretch> stretches_without(const std::vector<Emission>& heard, int64_t frames) {
  constexpr int64_t shortest = 16;  // In frames: longer than a sentence's wait between tokens.
  std::vector<Stretch> found;
  int64_t first = 0;
  for (const Emission& emission : heard) {
    if (emission.frame - first >= shortest) found.push_back({first, emission.frame});
    first = emission.frame + std::max(emission.duration, 1);
  }
  if (frames - first >= shortest) found.push_back({first, frames});
  return found;
}

}  // namespace

std::vector<Emission> decode_roughly(const Model& model, const Operand& encoder_out,
                                     int64_t frames) {
  // In nats. Parakeet still passes over some words at 3, and adds stray ones at 10.
  constexpr double second_blank_penalty = 6;
  std::vector<Emission> heard;
  decode_stretches(model, encoder_out, {{0, frames}}, 0, heard);
  decode_stretches(model, encoder_out, stretches_without(heard, frames), second_blank_penalty,
                   heard);
  return heard;
}

}  // namespace transduct::detail::decode
