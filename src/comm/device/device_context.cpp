#include "comm/device/device_context.hpp"

#include <map>

#include "runtime/backend.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::comm {

DeviceContext::DeviceContext(std::unique_ptr<Accelerator> accelerator)
    : accelerator_(std::move(accelerator)),
      pinned_on_device_(accelerator_->pin(pinned_.get(), sizeof(Pinned))) {
  free_.reserve(most_fences);
  for (Fence::Words& words : pinned_->fences) free_.push_back(&words);
}

DeviceContext& DeviceContext::of(Device device) {
  static std::mutex mutex;
  static auto& device_contexts = *new std::map<int, std::unique_ptr<DeviceContext>>;
  const std::lock_guard held(mutex);
  if (const auto found = device_contexts.find(device.index); found != device_contexts.end())
    return *found->second;
  check_device(device);
  auto made = std::make_unique<DeviceContext>(make_cuda_accelerator(device.index));
  device_contexts[device.index] = std::move(made);
  return *device_contexts[device.index];
}

std::byte* DeviceContext::on_device(const void* word) const {
  return pinned_on_device_ +
         (static_cast<const std::byte*>(word) - reinterpret_cast<std::byte*>(pinned_.get()));
}

DeviceContext::BorrowedCopyStream DeviceContext::borrow_copy_stream() {
  const std::lock_guard held(copy_stream_mutex_);
  if (idle_copy_streams_.empty()) {
    if (copy_streams_.size() == most_copy_streams) {
      fail(ErrorCode::runtime, most_copy_streams / 2, " channels use ",
           to_string(accelerator_->device()), ", which is the most");
    }
    CommandBuffer& commands = pinned_->command_buffers[copy_streams_.size()];
    copy_streams_.emplace_back(*accelerator_, commands, on_device(&commands));
    idle_copy_streams_.push_back(&copy_streams_.back());
  }
  BorrowedCopyStream lent(idle_copy_streams_.back(), {this});
  idle_copy_streams_.pop_back();
  return lent;
}

void DeviceContext::take_back(CopyStream& copy_stream) {
  // A stream with unfinished commands is not reused: the next queue's kernels would follow them.
  if (!copy_stream.is_settled()) return;
  const std::lock_guard held(copy_stream_mutex_);
  idle_copy_streams_.push_back(&copy_stream);
}

Fence DeviceContext::take_fence() {
  const std::lock_guard held(fence_mutex_);
  if (free_.empty()) {
    std::erase_if(unreached_, [&](Fence fence) {
      const bool reached = fence.is_reached();
      if (reached) free_.push_back(fence.words);
      return reached;
    });
  }
  if (free_.empty()) {
    fail(ErrorCode::runtime, most_fences, " transfers are queued on ",
         to_string(accelerator_->device()), ", which is the most; synchronize first");
  }
  ++serials_;
  const Fence fence{free_.back(), serials_};
  free_.pop_back();
  return fence;
}

void DeviceContext::arrive(const Stream& stream, Fence fence) {
  accelerator_->signal(stream, on_device(&fence.words->reached), fence.serial);
}

void DeviceContext::hold(const Stream& stream, Fence fence) {
  accelerator_->await(stream, on_device(&fence.words->released), fence.serial);
}

void DeviceContext::release(Fence fence) {
  fence.words->released.store(fence.serial);
  if (fence.is_reached()) return put_back(fence);
  const std::lock_guard held(fence_mutex_);
  unreached_.push_back(fence);
}

void DeviceContext::put_back(Fence fence) {
  const std::lock_guard held(fence_mutex_);
  free_.push_back(fence.words);
}

bool DeviceContext::has_queued_transfers() {
  const std::lock_guard held(fence_mutex_);
  return free_.size() + unreached_.size() < most_fences;
}

}  // namespace transduct::detail::comm
