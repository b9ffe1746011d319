#include "transduct/stream.hpp"

#include "runtime/errors/fail.hpp"
#include "runtime/stream_state.hpp"

namespace transduct {
namespace detail {

StreamState::~StreamState() {
  if (owned_timeline_) owned_timeline_->close(*queue_);
}

Stream StreamState::make_stream(std::shared_ptr<Queue> queue) {
  Stream stream;
  stream.state_ = std::make_shared<StreamState>(std::move(queue));
  return stream;
}

Timeline& StreamState::make_timeline() {
  const std::lock_guard lock(mutex_);
  if (!owned_timeline_) {
    std::shared_ptr<Timeline> timeline = queue_->exact_timeline();
    if (!timeline) timeline = probed_timeline(*queue_);
    timeline->open(*queue_);
    owned_timeline_ = std::move(timeline);
    timeline_.store(owned_timeline_.get(), std::memory_order_release);
  }
  return *owned_timeline_;
}

void order_after(const Stream& stream, const Stamp& stamp) {
  Timeline& timeline = timeline_of(stream);
  if (stamp.position <= timeline.horizon(*stamp.timeline)) return;
  const std::shared_ptr<Marker> marker = stamp.timeline->marker_at(stamp.position);
  if (!marker) return;
  if (StreamState* state = StreamState::of(stream)) {
    state->queue().wait(marker);
    timeline.learn({{stamp}});
  } else {
    marker->synchronize();
    stamp.timeline->finish(stamp.position);
  }
}

}  // namespace detail

using detail::StreamState;

bool Event::done() const {
  if (marker_ && !marker_->done()) return false;
  if (clock_) clock_->finish();
  return true;
}

void Event::synchronize() const {
  if (marker_) marker_->synchronize();
  if (clock_) clock_->finish();
}

Stream::Stream(Device device) {
  detail::check_device(device);
  *this = StreamState::make_stream(device.is_cuda() ? detail::cuda::make_queue(device.index)
                                                    : detail::host::make_queue());
}

Stream Stream::wrap_cuda(void* handle, int device_index) {
  detail::cuda::check_device(device_index);
  return StreamState::make_stream(detail::cuda::wrap_queue(handle, device_index));
}

Device Stream::device() const { return state_ ? state_->queue().device() : Device::cpu(); }

void* Stream::cuda_handle() const { return state_ ? state_->queue().cuda_handle() : nullptr; }

std::uint64_t Stream::id() const { return detail::timeline_of(*this).id(); }

void Stream::launch(std::function<void()> work) const {
  detail::require(work != nullptr, "launch: the function is null");
  if (!state_) return work();
  state_->queue().launch(std::move(work));
}

Event Stream::record() const {
  Event event;
  if (!state_) return event;
  if (state_->queue().untracked() != nullptr) {
    event.marker_ = state_->queue().record();
    return event;
  }
  auto [marker, clock] = state_->timeline().record(state_->queue());
  event.marker_ = std::move(marker);
  event.clock_ = std::make_shared<const detail::Clock>(std::move(clock));
  return event;
}

void Stream::wait(const Event& event) const {
  if (!state_) return event.synchronize();
  if (event.marker_) state_->queue().wait(event.marker_);
  if (event.clock_ && state_->queue().untracked() == nullptr) {
    state_->timeline().learn(*event.clock_);
  }
}

void Stream::synchronize() const {
  if (!state_) return;
  detail::Timeline* timeline = state_->timeline_if_made();
  const detail::Clock clock = timeline != nullptr ? timeline->cut() : detail::Clock();
  state_->queue().synchronize();
  clock.finish();
}

}  // namespace transduct
