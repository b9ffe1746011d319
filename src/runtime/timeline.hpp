// Vector clocks: what is known to be ordered before the next work of each stream.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/backend.hpp"
#include "runtime/os/fork.hpp"

namespace transduct::detail {

/// The work of one stream up to a position. Position 0 holds none.
struct Stamp {
  std::shared_ptr<Timeline> timeline;
  std::uint64_t position = 0;
};

/// At most one stamp for each timeline, in the order of their ids. Finished ones may be left out.
struct Clock {
  std::vector<Stamp> stamps;

  void merge(const Clock& other);
  /// Notes that all of it has finished.
  void finish() const;
};

enum class Progress {
  finished,
  running,
  stalled,  ///< Waiting for it here would never end.
};

/// The positions and the vector clock of one stream, which it may outlive. Thread-safe.
class Timeline : public std::enable_shared_from_this<Timeline> {
 public:
  Timeline();
  virtual ~Timeline() = default;

  /// The null stream's, with id 0. Its work is always finished.
  static Timeline& null();

  std::uint64_t id() const { return id_; }
  /// A position that holds all the work queued so far.
  std::uint64_t now() const { return now_.load(std::memory_order_acquire); }
  /// The last position that is known to have finished.
  std::uint64_t finished() const { return finished_.load(std::memory_order_acquire); }
  void finish(std::uint64_t position);
  /// Asks the back end how far `position` is. Never blocks.
  Progress poll(std::uint64_t position) noexcept {
    return position <= finished() ? Progress::finished : ask(position);
  }
  bool has_finished(std::uint64_t position) { return poll(position) == Progress::finished; }

  /// The last position of `other` that has finished or is ordered before this stream's next work.
  std::uint64_t horizon(const Timeline& other) const;
  /// The clock of an event or a synchronisation that is queued after this call.
  Clock cut();
  /// Takes in the clock of an event, after the wait for it has been queued.
  void learn(const Clock& clock);
  /// An event at `position` of this stream, or as soon after it as the back end can tell.
  virtual std::shared_ptr<Marker> marker_at(std::uint64_t position) = 0;
  /// An event at this point of `queue`, which is this stream's, and its clock.
  virtual std::pair<std::shared_ptr<Marker>, Clock> record(Queue& queue);

  /// A stream is open while the user has a handle on it. Only then may `queue` be used.
  virtual void open(Queue& queue);
  virtual void close(Queue& queue) noexcept;
  bool closed() const { return handles_.load() == 0; }

 protected:
  virtual Progress ask(std::uint64_t position) noexcept = 0;
  /// A position that holds the work queued so far, and none that is queued later.
  virtual std::uint64_t end_position() { return now(); }
  /// Starts the next position, and returns the one before.
  std::uint64_t advance() { return now_.fetch_add(1); }
  /// Closes one handle. With the last, the stream forgets what it has waited for.
  void drop_handle();
  /// In the child of a fork the stream does not run, and its locks may be held for ever.
  bool forked() const { return generation_ != os::fork_generation(); }

 private:
  explicit Timeline(std::uint64_t id) : id_(id) {}
  class Null;

  const std::uint64_t id_;
  const unsigned generation_ = os::fork_generation();
  std::atomic<std::uint64_t> now_{0};
  std::atomic<std::uint64_t> finished_{0};
  std::atomic<int> handles_{0};
  mutable std::mutex clock_mutex_;
  Clock known_;  // Of the other streams.
};

/// The timeline of a queue that also runs work which we do not see, as a CUDA stream does. Each
/// event ends a position, and progress is learnt from events. Wrappers of one stream share it.
std::shared_ptr<Timeline> probed_timeline(Queue& queue);

}  // namespace transduct::detail
