#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace transduct::detail::cpu {

/// While it lives, this thread rounds to nearest, traps nothing and flushes subnormals, which are
/// slow. Results then do not depend on the mode of whichever thread runs a task.
class FloatMode {
 public:
  FloatMode() { write(ours); }
  ~FloatMode() { write(outer_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t ours = 0x9FC0;  // MXCSR: FTZ, all six masks, DAZ.
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t ours = 1U << 24;  // FPCR: FZ.
  static std::uint64_t read() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "transduct supports x86-64 and AArch64"
#endif

  std::uint64_t outer_ = read();
};

}  // namespace transduct::detail::cpu
