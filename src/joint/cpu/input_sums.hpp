// The gradient of `encoder_out` or `predictor_out`, as sums over cells.
#pragma once

#include "joint/job.hpp"
#include "kernels/cpu/packing.hpp"
#include "kernels/cpu/tasks.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

template <class Real>
class InputSums {
 public:
  /// A gradient of the real type is summed in the caller's memory. Any other is summed in `spare`,
  /// and rounded by `finish`.
  InputSums(const JointJob& job, bool of_encoder, void* spare)
      : job_(job),
        of_encoder_(of_encoder),
        dtype_((of_encoder ? job.problem.encoder : job.problem.predictor).dtype),
        rows_(of_encoder ? job.problem.frames : job.problem.columns),
        gradient_(of_encoder ? job.gradients.encoder : job.gradients.predictor),
        sums_{static_cast<Real*>(dtype_ == job.problem.real_dtype ? gradient_ : spare),
              job.problem.hidden} {}

  /// Sets the sums to zero, or to NaN for an utterance whose loss is NaN.
  void start() const {
    for_each_row([&](int64_t b, int64_t row) {
      const auto value =
          static_cast<Real>(job_.gradient_is_nan(of_encoder_, b, row) ? not_a_number : 0);
      Real* sums = sums_.row(b * rows_ + row);
      for (int64_t h = 0; h < sums_.stride; ++h) sums[h] = value;
    });
  }

  /// Adds columns [first, end) of a cell's row.
  TRANSDUCT_INLINE void add(JointCell cell, const Real* values, int64_t first, int64_t end) const {
    if (gradient_ == nullptr) return;
    Real* sums = sums_.row(cell.b * rows_ + (of_encoder_ ? cell.t : cell.u));
    int64_t h = first;
    for (; h + lanes<Real> <= end; h += lanes<Real>)
      store(sums + h, load(sums + h) + load(values + h));
    const auto rest = static_cast<int>(end - h);
    if (rest > 0) store_first(sums + h, load_first(sums + h, rest) + load(values + h), rest);
  }

  void finish() const {
    if (sums_.data == gradient_) return;
    for_each_row([&](int64_t b, int64_t row) {
      const int64_t index = b * rows_ + row;
      write_as(dtype_, gradient_, index * sums_.stride, sums_.row(index), sums_.stride);
    });
  }

 private:
  template <class Visit>
  void for_each_row(const Visit& visit) const {
    if (gradient_ == nullptr) return;
    run_tasks(job_.problem.batch, [&](int64_t b) {
      for (int64_t row = 0; row < rows_; ++row) visit(b, row);
    });
  }

  const JointJob& job_;
  bool of_encoder_;
  DType dtype_;
  int64_t rows_;  // To an utterance.
  void* gradient_;
  Matrix<Real> sums_;
};

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
