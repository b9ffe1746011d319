// What a back end supplies to the runtime.
#pragma once

#include <cxxabi.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "transduct/device.hpp"

namespace transduct::detail {

class Timeline;

/// A recorded point of a queue.
class Marker {
 public:
  virtual ~Marker() = default;
  virtual bool done() const = 0;
  virtual void synchronize() const = 0;
};

/// The back end's side of a Stream.
class Queue {
 public:
  virtual ~Queue() = default;
  virtual Device device() const = 0;
  virtual void* cuda_handle() const { return nullptr; }
  virtual void launch(std::function<void()> work) = 0;
  virtual std::shared_ptr<Marker> record() = 0;
  virtual void wait(const std::shared_ptr<Marker>& marker) = 0;
  virtual void synchronize() = 0;
  /// After this, destroying the queue does not wait for its work, which still runs.
  virtual void detach() {}

  /// The timeline that a back end keeps if it counts all the queue's work itself. Otherwise null,
  /// and progress is learnt from events and from the three calls below.
  virtual std::shared_ptr<Timeline> exact_timeline() { return nullptr; }
  /// Whether all queued work is known to have finished.
  virtual bool idle() const { return false; }
  /// What the wrappers of one stream have in common, and no other stream of the device ever has.
  virtual std::optional<std::uint64_t> identity() const { return std::nullopt; }
  /// Null, or why events say nothing about this queue's order at present.
  virtual const char* untracked() const { return nullptr; }
};

/// A base of exceptions that may also reach the user by another call. Once `reported` is set, a
/// stream no longer throws them.
struct SharedFailure {
  std::shared_ptr<const std::atomic<bool>> reported;
};

/// Keeps the first exception of concurrent or queued work for whoever waits for it.
class FirstFailure {
 public:
  template <class Work>
  void run(const Work& work) {
    try {
      work();
    } catch (const abi::__forced_unwind&) {
      throw;  // The thread is being ended, as Python does to threads that outlive it.
    } catch (const SharedFailure& shared) {
      keep_current(shared.reported);
    } catch (...) {
      keep_current(nullptr);
    }
  }

  void rethrow() {
    const std::lock_guard lock(mutex_);
    if (has_unreported()) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  bool has_unreported() const { return failure_ && !(reported_ && *reported_); }

  void keep_current(std::shared_ptr<const std::atomic<bool>> reported) {
    const std::lock_guard lock(mutex_);
    if (has_unreported()) return;
    failure_ = std::current_exception();
    reported_ = std::move(reported);
  }

  std::mutex mutex_;
  std::exception_ptr failure_;
  std::shared_ptr<const std::atomic<bool>> reported_;
};

/// Throws unless `device` exists here, saying what is missing.
void check_device(Device device);

namespace host {
std::shared_ptr<Queue> make_queue();
/// Whether the caller is work on some host stream.
bool on_worker_thread();
}  // namespace host

namespace cuda {
void check_device(int index);
int current_device();
std::shared_ptr<Queue> make_queue(int index);
std::shared_ptr<Queue> wrap_queue(void* handle, int index);
}  // namespace cuda

}  // namespace transduct::detail
