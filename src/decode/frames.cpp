#include "decode/frames.hpp"

#include "decode/cpu/kernels.hpp"
#include "runtime/errors/fail.hpp"
#include "runtime/observation.hpp"

namespace transduct::detail::decode {

void Frames::borrow(const Operand& tensor, int64_t b, int64_t count, const std::string& name) {
  borrowed_ = tensor;
  matrix_ = b;
  borrowed_count_ = count;
  std::vector<float> buffer;
  for (int64_t t = 0; t < count; ++t) {
    stop_if_cancelled();
    require(all_finite(read(first_borrowed_ + t, buffer), hidden_), name,
            " holds NaN or infinity in frame ", t);
  }
}

void Frames::keep_from(int64_t first) {
  const int64_t end = extent().frames;
  std::vector<float> kept, buffer;
  for (int64_t frame = first; frame < end; ++frame) {
    const float* values = read(frame, buffer);
    kept.insert(kept.end(), values, values + hidden_);
  }
  kept_ = std::move(kept);
  first_borrowed_ = end;
  borrowed_count_ = 0;
}

const float* Frames::read(int64_t frame, std::vector<float>& buffer) const {
  const int64_t row = frame - first_borrowed_;
  // A negative row counts back from the end of `kept_`.
  if (row < 0) return &kept_[std::ssize(kept_) + row * hidden_];
  buffer.resize(hidden_ + cpu::row_slack);  // `read_row` writes whole vectors.
  cpu::chosen_decode_kernels().read_row(borrowed_, borrowed_.row_offset(matrix_, row), hidden_,
                                        buffer.data());
  return buffer.data();
}

}  // namespace transduct::detail::decode
