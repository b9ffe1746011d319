#pragma once

#include <string>

#include "decode/search/search.hpp"

namespace transduct::detail::decode {

/// The encoder's frames of one utterance, as far as a search may still ask for them. Most are read
/// in place from the caller's tensor. A stream also holds a copy of a few frames from earlier
/// pieces, since the caller may have freed those.
class Frames {
 public:
  explicit Frames(int64_t hidden) : hidden_(hidden) {}

  Extent extent() const { return {first_borrowed_ + borrowed_count_, ended_}; }

  /// Appends the first `count` frames of the tensor's matrix `b`, without copying them. Throws if a
  /// frame is not finite; the error calls the matrix `name`. `keep_from` must come between two such
  /// calls.
  void borrow(const Operand& tensor, int64_t b, int64_t count, const std::string& name);
  /// Stops using the caller's tensor, and keeps a copy of the frames from `first` on.
  void keep_from(int64_t first);
  /// Records that the utterance has no more frames.
  void end() { ended_ = true; }

  /// Returns a frame's `hidden` floats. `frame` counts from the utterance's start. The pointer is
  /// valid until `buffer` is next used, or `keep_from` is called.
  const float* read(int64_t frame, std::vector<float>& buffer) const;

 private:
  int64_t hidden_;
  std::vector<float> kept_;  // Copies of the frames just before `first_borrowed_`.
  Operand borrowed_{};
  // Row 0 of matrix `matrix_` in `borrowed_` is the utterance's frame `first_borrowed_`.
  int64_t matrix_ = 0, first_borrowed_ = 0, borrowed_count_ = 0;
  bool ended_ = false;
};

}  // namespace transduct::detail::decode
