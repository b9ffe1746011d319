#pragma once

#include <cstddef>

namespace transduct::detail {

inline constexpr std::size_t cache_line = 64;
/// CPUs prefetch cache lines in pairs, so what two cores write is kept this far apart.
inline constexpr std::size_t cache_line_pair = 2 * cache_line;

}  // namespace transduct::detail
