// `DecoderStream`: the search of one utterance, which runs as far as it can after each piece of
// frames.
#include <atomic>

#include "decode/steps.hpp"
#include "runtime/errors/fail.hpp"
#include "runtime/observation.hpp"

namespace transduct {
namespace detail::decode {

/// What a `DecoderStream` holds. It keeps the model alive, so it may outlive its decoder.
struct StreamState {
  std::shared_ptr<const Model> model;
  Utterance utterance;
  std::atomic<bool> in_use{false};

  /// Decodes up to the end of `frames`. If decoding throws, the utterance is put back as it was.
  void advance_to(Frames frames) {
    const Stage stage("transduct::decode");
    std::unique_ptr<Search> search = utterance.search->clone();
    const std::size_t settled = utterance.settled.size();
    std::swap(utterance.frames, frames);
    try {
      run_searches(*model, model->settings.beam, {&utterance, 1});
      utterance.frames.keep_from(utterance.search->first_open_frame());
    } catch (...) {
      utterance.frames = std::move(frames);
      utterance.search = std::move(search);
      utterance.settled.resize(settled);
      throw;
    }
  }
};

namespace {

/// Marks a stream as in use for the length of one call. A second call is refused, not made to wait:
/// it may come from a signal handler or a predictor's callback on the same thread, and would hang.
class StreamUse {
 public:
  explicit StreamUse(StreamState* state) : state_(state) {
    require(state != nullptr, "the stream was moved from");
    if (state->in_use.exchange(true))
      fail(ErrorCode::runtime, "the stream is in use by another call");
  }
  ~StreamUse() { state_->in_use = false; }
  StreamUse(const StreamUse&) = delete;
  StreamUse& operator=(const StreamUse&) = delete;

 private:
  StreamState* state_;
};

}  // namespace
}  // namespace detail::decode

using detail::decode::StreamUse;

DecoderStream::DecoderStream(std::shared_ptr<const detail::decode::Model> model) {
  detail::decode::Utterance utterance{detail::decode::Frames(model->joiner.hidden()),
                                      model->start_search()};
  state_.reset(new detail::decode::StreamState{std::move(model), std::move(utterance)});
}

DecoderStream::DecoderStream(DecoderStream&&) noexcept = default;
DecoderStream& DecoderStream::operator=(DecoderStream&&) noexcept = default;
DecoderStream::~DecoderStream() = default;

void DecoderStream::push(const HostTensor& frames, const Observer& observer) {
  using namespace detail::decode;
  const StreamUse use(state_.get());
  const detail::Observation observation(observer);
  Frames longer = state_->utterance.frames;
  detail::require(!longer.extent().ended, "the stream has finished, so it takes no more frames");
  const auto tensor =
      checked_operand(frames, "frames", {any_extent, state_->model->joiner.hidden()});
  longer.borrow(tensor, 0, frames.layout.shape[0], "frames");
  state_->advance_to(std::move(longer));
}

Hypothesis DecoderStream::partial(std::int64_t skipped) const {
  const StreamUse use(state_.get());
  const std::vector<Emission>& settled = state_->utterance.settled;
  detail::require(skipped >= 0 && skipped <= std::ssize(settled), "skipped is ", skipped, ", but ",
                  settled.size(), " tokens are final");
  Hypothesis best = std::move(state_->utterance.search->best(1).front());
  best.emissions.insert(best.emissions.begin(), settled.begin() + skipped, settled.end());
  best.final_tokens = std::ssize(settled);
  return best;
}

std::vector<Hypothesis> DecoderStream::finish(const Observer& observer) {
  const StreamUse use(state_.get());
  const detail::Observation observation(observer);
  detail::decode::Frames all = state_->utterance.frames;
  all.end();
  state_->advance_to(std::move(all));
  return state_->utterance.results(state_->model->settings.beam);
}

std::int64_t DecoderStream::frames() const {
  const StreamUse use(state_.get());
  return state_->utterance.frames.extent().frames;
}

}  // namespace transduct
