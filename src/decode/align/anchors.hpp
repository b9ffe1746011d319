// Matches the tokens that a rough decoding heard to those of the transcript, in time and memory
// that grow about in proportion to their lengths.
#pragma once

#include "decode/networks/arcs.hpp"

namespace transduct::detail::decode {

/// A match: the heard token with the index `heard` is taken to be the transcript's token at
/// `position`.
struct Anchor {
  int32_t heard, position;
};

/// Returns anchors in which both indices rise. There are none if no match is better than chance.
/// `vocabulary` is the number of tokens that the model has.
std::vector<Anchor> find_anchors(std::span<const Emission> heard,
                                 std::span<const int32_t> transcript, int32_t vocabulary);

}  // namespace transduct::detail::decode
