#include "memory/registry.hpp"

#include <pthread.h>

#include "memory/policy.hpp"

namespace transduct {
namespace {

/// The one instance is never destroyed, since arrays may be freed after the static destructors have
/// run.
struct Registry {
  std::mutex guarded_mutex;
  std::set<detail::Policy*> guarded;  // The allocators whose locks a fork holds.
  std::mutex cuda_mutex;
  std::map<int, Allocator*> cuda_defaults;  // By device index, under `cuda_mutex`.

  static Registry& get() {
    static Registry& registry = *new Registry;
    [[maybe_unused]] static const int registered = pthread_atfork(lock, unlock, unlock);
    return registry;
  }

  static void lock() {
    get().cuda_mutex.lock();
    get().guarded_mutex.lock();
    for (detail::Policy* policy : get().guarded) policy->lock_all();
  }

  static void unlock() {
    for (detail::Policy* policy : get().guarded) policy->unlock_all();
    get().guarded_mutex.unlock();
    get().cuda_mutex.unlock();
  }
};

}  // namespace

void detail::guard_across_fork(Policy& policy) {
  const std::lock_guard lock(Registry::get().guarded_mutex);
  Registry::get().guarded.insert(&policy);
}

void detail::stop_guarding(Policy& policy) {
  const std::lock_guard lock(Registry::get().guarded_mutex);
  Registry::get().guarded.erase(&policy);
}

Allocator& default_allocator(Device device) {
  if (device == Device::cpu()) {
    static Allocator& host = *new Allocator();
    return host;
  }
  if (!device.is_cuda()) detail::check_device(device);
  auto& defaults = Registry::get().cuda_defaults;
  std::unique_ptr<Allocator> made;  // If another thread is first, this dies after the lock.
  std::unique_lock lock(Registry::get().cuda_mutex);
  if (!defaults.contains(device.index)) {
    // A fork takes the lock, and the driver may fork while it starts.
    lock.unlock();
    made = std::make_unique<Allocator>(device);
    lock.lock();
    if (!defaults.contains(device.index)) defaults.emplace(device.index, made.release());
  }
  return *defaults.at(device.index);
}

void detail::trim_default_allocators() {
  default_allocator().trim();
  std::unique_lock lock(Registry::get().cuda_mutex);
  const std::map<int, Allocator*> defaults = Registry::get().cuda_defaults;
  lock.unlock();
  for (const auto& [index, allocator] : defaults) allocator->trim();
}

}  // namespace transduct
