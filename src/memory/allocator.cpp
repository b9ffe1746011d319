#include "transduct/allocator.hpp"

#include <thread>

#include "memory/policy.hpp"
#include "memory/registry.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct {

using detail::Policy;

Allocator::Allocator(Device device, AllocatorOptions options) {
  detail::check_device(device);
  const bool has_upstream = options.upstream.allocate != nullptr;
  detail::require(has_upstream == (options.upstream.release != nullptr),
                  "upstream needs both its allocate and its release function");
  auto device_pool =
      has_upstream
          ? detail::make_upstream_pool(std::move(options.upstream), options.limit)
          : detail::make_paged_pool(device.is_cuda() ? detail::cuda::make_pages(device.index)
                                                     : detail::make_host_pages(options.limit),
                                    options.limit);
  policy_ = std::make_unique<Policy>(device, std::move(device_pool), std::move(options.on_leak));
  // Whether an upstream's memory survives a fork is for the upstream to say.
  if (!device.is_cuda() && !has_upstream) detail::guard_across_fork(*policy_);
}

Allocator::Allocator(std::unique_ptr<Policy> policy) : policy_(std::move(policy)) {}

std::unique_ptr<Allocator> Policy::make_allocator(std::unique_ptr<Policy> policy) {
  return std::unique_ptr<Allocator>(new Allocator(std::move(policy)));
}

Allocator::~Allocator() {
  detail::stop_guarding(*policy_);
  // ~Policy waits for the streams, and a stream's own worker must not wait for itself.
  if (detail::host::on_worker_thread()) {
    std::thread([policy = std::move(policy_)]() mutable { policy.reset(); }).detach();
  }
}

Device Allocator::device() const { return policy_->device(); }

Block Allocator::allocate(std::size_t nbytes, const Stream& stream) {
  return policy_->allocate(nbytes, stream);
}

void Allocator::share(const Block& block, const Stream& stream) { policy_->share(block, stream); }

void Allocator::release(const Block& block, const Stream& stream) {
  policy_->release(block, stream);
}

Block Allocator::allocate_direct(std::size_t nbytes) {
  return policy_->allocate_slow(nbytes, {}, detail::TrackedBlock::Origin::device_pool);
}

void Allocator::detach(const Block& block, const Stream& stream) { policy_->detach(block, stream); }

Block Allocator::adopt(void* ptr, std::size_t nbytes, std::function<void()> deleter,
                       const Stream& stream) {
  return policy_->adopt({static_cast<std::byte*>(ptr), nbytes}, std::move(deleter), stream);
}

void Allocator::trim() { policy_->trim(); }

AllocatorStats Allocator::stats() const { return policy_->stats(); }

std::vector<StreamStats> Allocator::stream_stats() const { return policy_->stream_stats(); }

void Allocator::start_recording(std::size_t max_records) { policy_->start_recording(max_records); }

void Allocator::stop_recording() { policy_->stop_recording(); }

std::vector<AllocatorRecord> Allocator::records() const { return policy_->records(); }

std::string Allocator::snapshot() const { return to_pickle(policy_->snapshot()); }

}  // namespace transduct
