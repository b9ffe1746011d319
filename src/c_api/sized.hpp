#pragma once

#include <algorithm>
#include <cstring>

#include "c_api/boundary.hpp"
#include "transduct/observer.hpp"

namespace transduct::detail {

/// No struct will grow past this, so a larger size was never set.
inline constexpr std::size_t largest_struct = 4096;

/// Reads a C struct that starts with its size. A caller built against an older release has a
/// shorter struct, whose missing fields read as zero; `first_size` is the shortest ever released.
/// One built against a newer release has a longer struct, whose extra fields must be zero.
template <class Struct>
Struct read_sized(const Struct* given, const char* name, std::size_t first_size = sizeof(Struct)) {
  const std::size_t size = present(given, name).size;
  require(size >= first_size && size <= largest_struct, name, "->size is ", size,
          "; set it to the struct's sizeof");
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  const std::size_t known = std::min(size, sizeof(Struct));
  if (std::any_of(bytes + known, bytes + size, [](unsigned char byte) { return byte != 0; })) {
    fail(ErrorCode::unsupported, name, " sets a field that this version of transduct lacks");
  }
  Struct result{};
  std::memcpy(&result, bytes, known);
  return result;
}

/// Fills as much of a caller's struct as its size says, and leaves that size as it is.
template <class Struct>
void write_sized(Struct* target, Struct value, const char* name) {
  value.size = present(target, name).size;
  require(value.size > sizeof value.size && value.size <= largest_struct, name, "->size is ",
          value.size, "; set it to the struct's sizeof");
  std::memcpy(target, &value, std::min(value.size, sizeof value));
}

/// Null means none.
inline Observer observer_of(const transduct_observer* observer) {
  if (observer == nullptr) return {};
  const auto given = read_sized(observer, "observer");
  return {.cancelled = given.cancelled, .stage = given.stage, .context = given.context};
}

}  // namespace transduct::detail
