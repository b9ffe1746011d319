#include "comm/device/copier.hpp"

#include <sched.h>

#include <map>

#include "comm/system/os.hpp"
#include "runtime/backend.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::comm {

Copier::Copier(std::unique_ptr<Accelerator> accelerator)
    : accelerator_(std::move(accelerator)),
      pinned_on_device_(accelerator_->pin(pinned_.get(), sizeof(Pinned))) {
  free_.reserve(most_gates);
  for (Gate::Words& words : pinned_->gates) free_.push_back(&words);
}

Copier& Copier::of(Device device) {
  static std::mutex mutex;
  static auto& copiers = *new std::map<int, std::unique_ptr<Copier>>;
  const std::lock_guard held(mutex);
  if (const auto found = copiers.find(device.index); found != copiers.end()) return *found->second;
  check_device(device);
  auto made = std::make_unique<Copier>(make_cuda_accelerator(device.index));
  copiers[device.index] = std::move(made);
  return *copiers[device.index];
}

std::byte* Copier::on_device(const void* word) const {
  return pinned_on_device_ +
         (static_cast<const std::byte*>(word) - reinterpret_cast<std::byte*>(pinned_.get()));
}

std::uint64_t Copier::start(const Copy& copy) {
  const std::lock_guard held(copy_mutex_);
  accelerator_->copy(copy);
  accelerator_->signal(accelerator_->copy_stream(), on_device(&pinned_->copied), tickets_ + 1);
  ++tickets_;
  return tickets_;
}

void Copier::settle() {
  std::unique_lock held(copy_mutex_);
  const std::uint64_t last = tickets_;
  held.unlock();
  constexpr Seconds patience(0.5);  // Far longer than a working device needs for a ring of chunks.
  const Deadline deadline(patience);
  while (!has_copied(last) && !deadline.passed()) sched_yield();
}

Gate Copier::take_gate() {
  const std::lock_guard held(gate_mutex_);
  if (free_.empty()) {
    std::erase_if(unreached_, [&](Gate gate) {
      const bool reached = gate.is_reached();
      if (reached) free_.push_back(gate.words);
      return reached;
    });
  }
  if (free_.empty()) {
    fail(ErrorCode::runtime, most_gates, " transfers are queued on ",
         to_string(accelerator_->device()), ", which is the most; synchronize first");
  }
  ++serials_;
  const Gate gate{free_.back(), serials_};
  free_.pop_back();
  return gate;
}

void Copier::arrive(const Stream& stream, Gate gate) {
  accelerator_->signal(stream, on_device(&gate.words->reached), gate.serial);
}

void Copier::hold(const Stream& stream, Gate gate) {
  accelerator_->await(stream, on_device(&gate.words->opened), gate.serial);
}

void Copier::open(Gate gate) {
  gate.words->opened.store(gate.serial);
  if (gate.is_reached()) return put_back(gate);
  const std::lock_guard held(gate_mutex_);
  unreached_.push_back(gate);
}

void Copier::put_back(Gate gate) {
  const std::lock_guard held(gate_mutex_);
  free_.push_back(gate.words);
}

}  // namespace transduct::detail::comm
