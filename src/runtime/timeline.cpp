#include "runtime/timeline.hpp"

#include <algorithm>
#include <limits>

namespace transduct::detail {
namespace {

std::atomic<std::uint64_t> last_id{0};

std::uint64_t id_of(const Stamp& stamp) { return stamp.timeline->id(); }

}  // namespace

void Clock::merge(const Clock& other) {
  auto place = stamps.begin();
  for (const Stamp& stamp : other.stamps) {
    place = std::ranges::lower_bound(place, stamps.end(), id_of(stamp), {}, id_of);
    if (place == stamps.end() || place->timeline != stamp.timeline) {
      place = stamps.insert(place, stamp);
    }
    place->position = std::max(place->position, stamp.position);
  }
}

void Clock::finish() const {
  for (const Stamp& stamp : stamps) stamp.timeline->finish(stamp.position);
}

class Timeline::Null final : public Timeline {
 public:
  Null() : Timeline(0) { handles_ = 1; }
  std::shared_ptr<Marker> marker_at(std::uint64_t) override { return nullptr; }
  Progress ask(std::uint64_t) noexcept override { return Progress::finished; }
};

Timeline::Timeline() : id_(++last_id) {}

Timeline& Timeline::null() {
  static const auto& never_destroyed = *new std::shared_ptr<Timeline>(std::make_shared<Null>());
  return *never_destroyed;
}

void Timeline::finish(std::uint64_t position) {
  std::uint64_t seen = finished();
  while (seen < position && !finished_.compare_exchange_weak(seen, position)) {
  }
}

std::uint64_t Timeline::horizon(const Timeline& other) const {
  if (&other == this) return std::numeric_limits<std::uint64_t>::max();
  if (id_ == 0 || forked()) return other.finished();
  const std::lock_guard lock(clock_mutex_);
  const auto known = std::ranges::lower_bound(known_.stamps, other.id_, {}, id_of);
  const bool found = known != known_.stamps.end() && known->timeline.get() == &other;
  return std::max(other.finished(), found ? known->position : 0);
}

Clock Timeline::cut() {
  Clock clock;
  if (forked()) return clock;
  {
    const std::lock_guard lock(clock_mutex_);
    clock = known_;
  }
  // The position is read after the clock, so it includes every wait that the clock knows of.
  clock.merge({{{shared_from_this(), end_position()}}});
  return clock;
}

void Timeline::learn(const Clock& clock) {
  if (forked()) return;
  std::vector<Stamp> closed_streams;
  {
    const std::lock_guard lock(clock_mutex_);
    known_.merge(clock);
    std::erase_if(known_.stamps, [&](const Stamp& stamp) {
      if (stamp.timeline.get() == this || stamp.position <= stamp.timeline->finished()) return true;
      if (stamp.timeline->closed()) closed_streams.push_back(stamp);
      return false;
    });
  }
  // Nothing else polls a closed stream, so without this its stamp would stay in the clock for ever.
  for (const Stamp& stamp : closed_streams) stamp.timeline->poll(stamp.position);
}

std::pair<std::shared_ptr<Marker>, Clock> Timeline::record(Queue& queue) {
  Clock clock = cut();
  return {queue.record(), std::move(clock)};
}

void Timeline::open(Queue&) { ++handles_; }

void Timeline::close(Queue&) noexcept { drop_handle(); }

void Timeline::drop_handle() {
  const int left = --handles_;
  if (left > 0 || forked()) return;
  // Streams that waited for each other would keep each other's timelines alive.
  const std::lock_guard lock(clock_mutex_);
  known_ = {};
}

}  // namespace transduct::detail
