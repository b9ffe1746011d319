// A *loop* is a long stretch of the transcript that repeats a few tokens again and again, as a
// recogniser writes when it runs away. If a loop was not said, a great many of its paths score
// alike, since shifting it by one repetition changes almost nothing. Telling them apart would take
// most of the band's cells and gain nothing, so the search spends less on such a stretch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace transduct::detail::decode {

/// For each of the transcript's tokens: whether it lies in a loop.
inline std::vector<bool> tokens_in_loops(std::span<const std::int32_t> transcript) {
  constexpr std::int64_t longest_period = 8, least_repeated = 64;  // In tokens.
  const std::int64_t count = std::ssize(transcript);
  std::vector<bool> in_loop(count);
  for (std::int64_t period = 1; period <= longest_period; ++period) {
    std::int64_t first = period;  // Each token from here up to u equals the one a period before it.
    for (std::int64_t u = period; u <= count; ++u) {
      if (u < count && transcript[u] == transcript[u - period]) continue;
      if (u - first >= least_repeated)
        std::fill(in_loop.begin() + first, in_loop.begin() + u, true);
      first = u + 1;
    }
  }
  return in_loop;
}

}  // namespace transduct::detail::decode
