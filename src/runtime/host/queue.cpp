// Host streams: an in-order queue on a worker thread.
#include <algorithm>
#include <condition_variable>
#include <deque>
#include <limits>
#include <system_error>
#include <thread>

#include "runtime/errors/fail.hpp"
#include "runtime/os/deadline.hpp"
#include "runtime/timeline.hpp"

namespace transduct::detail::host {
namespace {

/// The stream whose work this thread runs.
thread_local Timeline* served = nullptr;

/// What a queue shares with its worker and its markers. Position n is its first n pieces of work.
class WorkList final : public Timeline {
 public:
  using Timeline::forked;

  void push(std::function<void()> work) {
    const auto held = lock();
    pending_.push_back(std::move(work));
    advance();
    work_arrived_.notify_one();
  }

  void end() {
    const std::lock_guard held(mutex_);
    ending_ = true;
    work_arrived_.notify_one();
  }

  void serve(FirstFailure& failure) {
    served = this;
    std::unique_lock held(mutex_);
    while (true) {
      work_arrived_.wait(held, [&] { return ending_ || !pending_.empty(); });
      if (pending_.empty()) return drop_handle();
      std::function<void()> work = std::move(pending_.front());
      pending_.pop_front();
      held.unlock();
      failure.run(work);
      work = nullptr;  // Its captures may own this stream, so they die outside the lock.
      held.lock();
      finish(finished() + 1);
      if (finished() < earliest_awaited_) continue;
      earliest_awaited_ = none_awaited;
      work_finished_.notify_all();
    }
  }

  void wait_for(std::uint64_t position) {
    if (finished() >= position) return;
    auto held = lock();
    if (served == this) {
      fail(ErrorCode::runtime, "synchronize: queued work can't wait for its own stream");
    }
    const auto is_finished = [&] {
      if (finished() >= position) return true;
      earliest_awaited_ = std::min(earliest_awaited_, position);
      return false;
    };
    while (!work_finished_.wait_for(held, os::longest_sleep, is_finished)) {
      held.unlock();
      os::check_interruption();
      held.lock();
    }
  }

  std::shared_ptr<Marker> marker_at(std::uint64_t position) override;

  /// The worker drops the handle when it exits, because until then `ask` needs the vector clock to
  /// detect a deadlock. After a fork there is no worker to do so.
  void close(Queue&) noexcept override {
    if (forked()) drop_handle();
  }

 private:
  Progress ask(std::uint64_t) noexcept override {
    const bool waits_for_caller = served != nullptr && horizon(*served) > served->finished();
    return forked() || waits_for_caller ? Progress::stalled : Progress::running;
  }

  void refuse_after_fork() const {
    if (forked()) {
      fail(ErrorCode::runtime, "this stream was made before a fork; make a new one in the child");
    }
  }

  std::unique_lock<std::mutex> lock() {
    refuse_after_fork();
    return std::unique_lock(mutex_);
  }

  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::condition_variable work_finished_;
  std::deque<std::function<void()>> pending_;
  bool ending_ = false;
  // The worker wakes the waiting threads only at this position, and not after each piece of work.
  // Those that wait for a later position then set it again.
  static constexpr std::uint64_t none_awaited = std::numeric_limits<std::uint64_t>::max();
  std::uint64_t earliest_awaited_ = none_awaited;
};

class HostMarker final : public Marker {
 public:
  HostMarker(std::shared_ptr<WorkList> work, std::uint64_t position)
      : work_(std::move(work)), position_(position) {}

  bool done() const override { return work_->finished() >= position_; }
  void synchronize() const override { work_->wait_for(position_); }

 private:
  std::shared_ptr<WorkList> work_;
  std::uint64_t position_;
};

std::shared_ptr<Marker> WorkList::marker_at(std::uint64_t position) {
  refuse_after_fork();
  return std::make_shared<HostMarker>(std::static_pointer_cast<WorkList>(shared_from_this()),
                                      position);
}

class HostQueue final : public Queue {
 public:
  HostQueue() {
    try {
      worker_ = std::make_unique<std::thread>(
          [work = work_, failure = failure_] { work->serve(*failure); });
    } catch (const std::system_error& error) {
      fail(ErrorCode::runtime, "a host stream needs a thread, and the system gives no more (see ",
           "`ulimit -u` and `ulimit -v`): ", error.what());
    }
  }

  ~HostQueue() override {
    if (work_->forked()) {
      // The worker does not exist here, and can be neither joined nor detached.
      [[maybe_unused]] const std::thread* abandoned = worker_.release();
      return;
    }
    work_->end();
    // For a worker, this stream may be its own, or be waiting for it.
    if (detached_ || on_worker_thread()) {
      worker_->detach();
    } else {
      worker_->join();
    }
  }

  Device device() const override { return Device::cpu(); }
  void launch(std::function<void()> work) override { work_->push(std::move(work)); }
  std::shared_ptr<Marker> record() override { return work_->marker_at(work_->now()); }

  void wait(const std::shared_ptr<Marker>& marker) override {
    if (!marker->done()) launch([marker] { marker->synchronize(); });
  }

  void synchronize() override {
    record()->synchronize();
    failure_->rethrow();
  }

  void detach() override { detached_ = true; }
  std::shared_ptr<Timeline> exact_timeline() override { return work_; }

 private:
  std::shared_ptr<WorkList> work_ = std::make_shared<WorkList>();
  // Apart from the timeline, which an allocator may drop under its lock: the destructor of an
  // exception can run any code.
  std::shared_ptr<FirstFailure> failure_ = std::make_shared<FirstFailure>();
  std::unique_ptr<std::thread> worker_;
  std::atomic<bool> detached_{false};
};

}  // namespace

std::shared_ptr<Queue> make_queue() { return std::make_shared<HostQueue>(); }

bool on_worker_thread() { return served != nullptr; }

}  // namespace transduct::detail::host
