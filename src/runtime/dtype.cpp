#include "transduct/dtype.hpp"

#include <iterator>

#include "runtime/errors/fail.hpp"

namespace transduct {
namespace {

struct Description {
  const char* name;
  std::size_t size;
};

const Description& describe(DType dtype) {
  static constexpr Description table[] = {{"float32", 4}, {"float16", 2}, {"bfloat16", 2},
                                          {"float64", 8}, {"int32", 4},   {"int64", 8},
                                          {"int8", 1},    {"int16", 2},   {"uint8", 1},
                                          {"uint16", 2},  {"uint32", 4},  {"uint64", 8}};
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= std::size(table)) {
    detail::fail(ErrorCode::invalid_dtype, "dtype ", static_cast<int>(dtype), " is unknown");
  }
  return table[index];
}

}  // namespace

std::size_t size_of(DType dtype) { return describe(dtype).size; }
const char* name_of(DType dtype) { return describe(dtype).name; }

}  // namespace transduct
