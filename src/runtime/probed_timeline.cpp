// The timeline of a stream whose progress can only be learnt from events.
#include <algorithm>
#include <map>

#include "runtime/errors/fail.hpp"
#include "runtime/timeline.hpp"

namespace transduct::detail {
namespace {

/// A probe is an event that is kept to query the stream's progress.
/// Past this many the oldest event is dropped, and its position is learnt from the next.
constexpr std::size_t most_probes = 256;

class ProbedTimeline final : public Timeline {
 public:
  ProbedTimeline() { advance(); }

  std::shared_ptr<Marker> marker_at(std::uint64_t position) override {
    const std::lock_guard lock(mutex_);
    if (position <= finished()) return nullptr;
    if (!has_probe(position)) {
      if (!can_record()) fail(ErrorCode::runtime, "stream ", id(), " can't record an event now");
      record_probe();
    }
    return probes_.lower_bound(position)->second;
  }

  std::pair<std::shared_ptr<Marker>, Clock> record(Queue& queue) override {
    auto event = Timeline::record(queue);
    const std::lock_guard lock(mutex_);
    for (const Stamp& stamp : event.second.stamps) {
      if (stamp.timeline.get() == this) keep_probe(stamp.position, event.first);
    }
    return event;
  }

  void open(Queue& queue) override {
    const std::lock_guard lock(mutex_);
    queues_.push_back(&queue);
    Timeline::open(queue);
  }

  void close(Queue& queue) noexcept override {
    if (forked()) return;
    const std::lock_guard lock(mutex_);
    try {
      // The user may destroy the stream now, so this event must answer for all its work.
      closing_position_ = 0;
      if (queues_.size() == 1 && can_record()) closing_position_ = record_probe();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it then counts as stalled.
    }
    std::erase(queues_, &queue);
    Timeline::close(queue);
  }

 private:
  Progress ask(std::uint64_t position) noexcept override {
    if (forked()) return Progress::stalled;
    const std::lock_guard lock(mutex_);
    // With no handle, nothing that we know of was queued after the event that closed it.
    if (queues_.empty() && closing_position_ > 0) position = std::min(position, closing_position_);
    try {
      while (!probes_.empty() &&
             (probes_.begin()->first <= finished() || probes_.begin()->second->done())) {
        finish(probes_.extract(probes_.begin()).key());
      }
      if (position > finished() && can_record()) {
        // An event that is recorded on an idle device still takes a moment to finish.
        if (const std::uint64_t end = end_position(); queues_.front()->idle()) {
          finish(end);
        } else if (!has_probe(position)) {
          record_probe();
        }
      }
    } catch (const std::exception&) {
      return Progress::stalled;  // The device has failed, which its next synchronize reports.
    }
    if (position <= finished()) return Progress::finished;
    return has_probe(position) ? Progress::running : Progress::stalled;
  }

  std::uint64_t end_position() override { return advance(); }

  bool can_record() const { return !queues_.empty() && queues_.front()->untracked() == nullptr; }

  bool has_probe(std::uint64_t position) const {
    return !probes_.empty() && probes_.rbegin()->first >= position;
  }

  std::uint64_t record_probe() {
    const std::uint64_t position = end_position();
    keep_probe(position, queues_.front()->record());
    return position;
  }

  void keep_probe(std::uint64_t position, std::shared_ptr<Marker> marker) {
    probes_.emplace(position, std::move(marker));
    if (probes_.size() > most_probes) probes_.erase(probes_.begin());
  }

  std::mutex mutex_;
  std::vector<Queue*> queues_;
  std::uint64_t closing_position_ = 0;  // Of the event recorded by the last `close`, or 0.
  std::map<std::uint64_t, std::shared_ptr<Marker>> probes_;  // By position.
};

}  // namespace

std::shared_ptr<Timeline> probed_timeline(Queue& queue) {
  const std::optional<std::uint64_t> identity = queue.identity();
  if (!identity) return std::make_shared<ProbedTimeline>();

  static std::mutex mutex;
  static auto& timelines = *new std::map<std::pair<int, std::uint64_t>, std::weak_ptr<Timeline>>;
  const std::pair key(queue.device().index, *identity);
  const std::lock_guard lock(mutex);
  if (auto known = timelines[key].lock()) return known;
  auto fresh = std::make_shared<ProbedTimeline>();
  timelines[key] = fresh;
  std::erase_if(timelines, [](const auto& entry) { return entry.second.expired(); });
  return fresh;
}

}  // namespace transduct::detail
