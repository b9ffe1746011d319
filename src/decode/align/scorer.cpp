#include "decode/align/scorer.hpp"

#include "runtime/observation.hpp"

namespace transduct::detail::decode {

BandScorer::BandScorer(const Model& model, const Frames& frames,
                       std::span<const int32_t> transcript, std::span<const Emission> heard)
    : joiner_(model.joiner),
      frames_(frames),
      transcript_(transcript),
      heard_(heard),
      predicted_((transcript.size() + 1) * joiner_.hidden()) {
  PredictorState state;
  for (int64_t u = 0; u <= std::ssize(transcript); ++u) {
    stop_if_cancelled();
    const int32_t token = u == 0 ? joiner_.rules().blank : transcript[u - 1];
    model.predictor->step({&token, 1}, {&state, 1}, &predicted_[u * joiner_.hidden()]);
  }
}

template <class PlaceOf>
void BandScorer::score(Band& band, std::span<const BandCell> cells, const Joiner& joiner,
                       CellState state, const PlaceOf& place_of) {
  constexpr int64_t rows_at_once = 128;
  for (int64_t start = 0; start < std::ssize(cells); start += rows_at_once) {
    stop_if_cancelled();
    const int64_t count = std::min(rows_at_once, std::ssize(cells) - start);
    for (int64_t i = 0; i < count; ++i) {
      const BandCell cell = cells[start + i];
      joiner.set_row(rows_, i, frames_.read(cell.frame, frame_),
                     &predicted_[cell.column * joiner.hidden()]);
    }
    joiner.run(rows_, count);
    for (int64_t i = 0; i < count; ++i) {
      const auto [frame, u] = cells[start + i];
      const Scores found = joiner.scores(rows_, i);
      Column& column = band.columns[u];
      column.states[frame - column.frames.first] = state;
      float* stored = &column.scores[(frame - column.frames.first) * band.width()];
      const auto rounded = [](const ScoredArc& arc) { return static_cast<float>(arc.score); };
      *stored = u < band.tokens() ? static_cast<float>(found.label(place_of(u)).score) : 0;
      stored = std::ranges::transform(found.arcs.blanks, stored + 1, rounded).out;
      std::ranges::transform(found.arcs.labels, stored, rounded);
    }
  }
}

void BandScorer::bound(Band& band, int32_t first, int32_t end) {
  // A shortlist pays only if the vocabulary is `least_shortening` times as long.
  constexpr int64_t longest_shortlist = 96, least_shortening = 3;
  std::vector<BandCell> cells;
  for (int32_t u = first; u < end; ++u) {
    const Column& column = band.columns[u];
    for (int32_t t = column.frames.first; t <= column.frames.last; ++t) {
      if (column.state(t) == CellState::absent) cells.push_back({t, u});
    }
  }
  if (cells.empty()) return;
  if (joiner_.rules().tokens < least_shortening * longest_shortlist) return make_exact(band, cells);

  std::vector<int32_t> shortlist;
  const auto add = [&](int32_t token) {
    const int64_t place = std::ranges::find(shortlist, token) - shortlist.begin();
    if (place == std::ssize(shortlist)) shortlist.push_back(token);
    return place;
  };
  std::vector<int64_t> places;
  for (int32_t u = first; u < std::min(end, band.tokens()); ++u) {
    places.push_back(add(transcript_[u]));
  }
  // The heard tokens hold most of a cell's probability, so with them the bound is close.
  const int64_t last_frame = band.columns[end - 1].frames.last;
  auto next =
      std::ranges::lower_bound(heard_, band.columns[first].frames.first, {}, &Emission::frame);
  for (; next != heard_.end() && next->frame <= last_frame; ++next) {
    if (std::ssize(shortlist) >= longest_shortlist) break;
    add(next->token);
  }
  score(band, cells, joiner_.restricted_to(shortlist), CellState::bounded,
        [&](int32_t u) { return places[u - first]; });
}

void BandScorer::make_exact(Band& band, std::span<const BandCell> cells) {
  score(band, cells, joiner_, CellState::exact, [&](int32_t u) { return transcript_[u]; });
}

}  // namespace transduct::detail::decode
