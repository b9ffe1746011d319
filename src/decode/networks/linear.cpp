#include "decode/networks/linear.hpp"

#include <sys/mman.h>

#include <bit>
#include <cstring>

#include "decode/cpu/kernels.hpp"
#include "kernels/cpu/tasks.hpp"
#include "runtime/cache_line.hpp"

namespace transduct::detail::decode {
namespace {

/// Allocates zeroed memory for weights. A large matrix goes on huge pages, since every step reads
/// all of it and would otherwise miss the TLB.
void* allocate_zeros(std::size_t bytes) {
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  const std::size_t alignment = bytes >= huge_page ? huge_page : cache_line;
  const std::size_t size = round_up(bytes, alignment);
  void* memory = std::aligned_alloc(alignment, size);
  if (memory == nullptr) throw std::bad_alloc();
  if (alignment == huge_page) madvise(memory, size, MADV_HUGEPAGE);  // Refusal only costs speed.
  return std::memset(memory, 0, size);
}

/// Rounds a finite value to the nearest bfloat16, ties to even.
BFloat16 to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return {static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16)};
}

int64_t strip_width() { return cpu::chosen_decode_kernels().strip_width; }

}  // namespace

Linear::Linear(const Weights& weight, std::vector<float> bias, DType dtype)
    : inputs_(weight.columns), is_bfloat16_(dtype == DType::bfloat16), bias_(std::move(bias)) {
  allocate(weight.rows);
  const int64_t width = strip_width();
  cpu::run_in_parts(strips_, width * inputs_, [&](int64_t first, int64_t end) {
    for (int64_t output = first * width; output < std::min(end * width, weight.rows); ++output) {
      const int64_t start = start_of(output);
      for (int64_t k = 0; k < inputs_; ++k) {
        if (is_bfloat16_) {
          static_cast<BFloat16*>(packed_.get())[start + k * width] =
              to_bfloat16(weight.row(output)[k]);
        } else {
          static_cast<float*>(packed_.get())[start + k * width] = weight.row(output)[k];
        }
      }
    }
  });
}

Linear::Linear(const Linear& whole, std::span<const int64_t> outputs)
    : inputs_(whole.inputs_), is_bfloat16_(whole.is_bfloat16_) {
  allocate(std::ssize(outputs));
  const int64_t width = strip_width();
  const auto copy_all = [&]<class Weight>(Weight* target) {
    for (int64_t i = 0; i < std::ssize(outputs); ++i) {
      if (outputs[i] == no_output) continue;
      bias_[i] = whole.bias_[outputs[i]];
      const Weight* from = static_cast<const Weight*>(whole.packed_.get()) + start_of(outputs[i]);
      Weight* to = target + start_of(i);
      for (int64_t k = 0; k < inputs_; ++k) to[k * width] = from[k * width];
    }
  };
  if (is_bfloat16_) {
    copy_all(static_cast<BFloat16*>(packed_.get()));
  } else {
    copy_all(static_cast<float*>(packed_.get()));
  }
}

void Linear::allocate(int64_t outputs) {
  strips_ = divide_up(outputs, strip_width());
  bias_.resize(strips_ * strip_width(), static_cast<float>(-infinity));
  packed_.reset(
      allocate_zeros(stride() * inputs_ * (is_bfloat16_ ? sizeof(BFloat16) : sizeof(float))));
}

int64_t Linear::start_of(int64_t output) const {
  const int64_t lane = output % strip_width();
  return (output - lane) * inputs_ + lane;
}

void Linear::apply(const float* in, int64_t rows, float* out, float* maxima, float* sums) const {
  constexpr int64_t rows_in_cache = 128;   // So many rows of `in` fit L2 beside two strips.
  constexpr int64_t tasks_per_thread = 4;  // Few enough to be long, and enough to even out.
  const int64_t worthwhile = divide_up(stride() * inputs_, cpu::smallest_task);
  const int64_t tasks = std::min({strips_, worthwhile, current_team().size * tasks_per_thread});
  const auto multiply = cpu::chosen_decode_kernels().multiply;
  for (int64_t row = 0; row < rows; row += rows_in_cache) {
    const cpu::ThinProduct product{.weights = packed_.get(),
                                   .is_bfloat16 = is_bfloat16_,
                                   .bias = bias_.data(),
                                   .strips = strips_,
                                   .depth = inputs_,
                                   .in = in + row * inputs_,
                                   .rows = std::min(rows_in_cache, rows - row),
                                   .out = out + row * stride(),
                                   .maxima = maxima ? maxima + row * strips_ : nullptr,
                                   .sums = sums ? sums + row * strips_ : nullptr};
    cpu::run_tasks(tasks, [&](int64_t i) {
      multiply(product, strips_ * i / tasks, strips_ * (i + 1) / tasks);
    });
  }
}

}  // namespace transduct::detail::decode
