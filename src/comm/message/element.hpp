#pragma once

#include <cstdint>
#include <iterator>

namespace transduct::detail::comm {

/// A message's dtype, as an index into `elements`. The index travels with the message, so all ranks
/// must have the same table. The entries up to uint64 are in the order of DType, which is cast to
/// an Element. Only the Python interfaces send the others.
using Element = std::uint8_t;

struct ElementType {
  const char* name;
  std::uint8_t size;         ///< Bytes per element.
  std::uint8_t dlpack_code;  ///< DLPack's DLDataTypeCode: 0 for int, 2 for float, and so on.
};

inline constexpr ElementType elements[] = {
    {"float32", 4, 2},
    {"float16", 2, 2},
    {"bfloat16", 2, 4},
    {"float64", 8, 2},
    {"int32", 4, 0},
    {"int64", 8, 0},
    {"int8", 1, 0},
    {"int16", 2, 0},
    {"uint8", 1, 1},
    {"uint16", 2, 1},
    {"uint32", 4, 1},
    {"uint64", 8, 1},
    {"bool", 1, 6},
    {"complex64", 8, 5},
    {"complex128", 16, 5},
    {"float8_e4m3fn", 1, 10},
    {"float8_e4m3fnuz", 1, 11},
    {"float8_e5m2", 1, 12},
    {"float8_e5m2fnuz", 1, 13},
    {"float8_e8m0fnu", 1, 14},
    {"float8_e5m3fnu", 1, 3},  // DLPack has no code for it, and 3 means opaque.
    {"float4_e2m1fn_x2", 1, 17},
    {"complex32", 4, 5},
};

/// Whether `element` is a known dtype, and `count` such elements take less than 2^63 bytes.
inline bool is_valid_size(std::uint64_t count, Element element) {
  std::int64_t bytes = 0;
  return element < std::size(elements) &&
         !__builtin_mul_overflow(count, elements[element].size, &bytes);
}

}  // namespace transduct::detail::comm
