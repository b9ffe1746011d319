#pragma once

#include <string>

#include "decode/search/search.hpp"

namespace transduct::detail::decode {

/// The frames of one utterance that a search may still ask for: a few that a stream has kept from
/// earlier pieces, and then those of the caller's tensor, which are read where they lie.
class Frames {
 public:
  explicit Frames(int64_t hidden) : hidden_(hidden) {}

  Extent extent() const { return {first_borrowed_ + borrowed_count_, ended_}; }

  /// Goes on with the first `count` frames of matrix `b`. Throws if one is not finite, and calls
  /// the matrix `name`.
  void borrow(const Operand& tensor, int64_t b, int64_t count, const std::string& name);
  /// Lets go of the caller's tensor, and keeps a copy of the frames from `first` on.
  void keep_from(int64_t first);
  void end() { ended_ = true; }

  /// The frame as floats, which may lie in `buffer`.
  const float* read(int64_t frame, std::vector<float>& buffer) const;

 private:
  int64_t hidden_;
  std::vector<float> kept_;  // The frames just before `first_borrowed_`.
  Operand borrowed_{};
  int64_t matrix_ = 0, first_borrowed_ = 0, borrowed_count_ = 0;
  bool ended_ = false;
};

}  // namespace transduct::detail::decode
