// CUDA's bfloat16 conversions, by the tests' own definition of the format.
#pragma once

#include <cuda_runtime.h>

#include "contract/reference.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier)
inline std::uint16_t __bfloat16_as_ushort(std::uint16_t bits) { return bits; }

inline std::uint16_t __float2bfloat16_rn(float value) {
  std::uint16_t bits = 0;
  write_element(transduct::DType::bfloat16, reinterpret_cast<std::byte*>(&bits), value);
  return bits;
}

// NOLINTEND(bugprone-reserved-identifier)
