// The C structs that the plain and the fused loss share, as their C++ counterparts.
#pragma once

#include <cstddef>

#include "c_api/sized.hpp"
#include "lattice/variant.hpp"
#include "transduct/c/rnnt.h"
#include "transduct/rnnt.hpp"

namespace transduct::detail {

inline Layout layout_of(const transduct_layout& given, const char* name) {
  require(given.rank >= 0 && given.rank <= 4, name, " has rank ", given.rank, "; the most is 4");
  Layout layout{static_cast<DType>(given.dtype), {given.shape, given.shape + given.rank}};
  if (given.strides != nullptr) layout.strides.assign(given.strides, given.strides + given.rank);
  layout.device = from_c(given.device);
  return layout;
}

inline std::optional<Layout> optional_layout_of(const transduct_layout& given, const char* name) {
  return given.rank == 0 ? std::nullopt : std::optional(layout_of(given, name));
}

inline std::vector<int64_t> durations_of(const int64_t* given, std::size_t count,
                                         const char* name) {
  if (count == 0) return {};
  require(count <= max_durations, name, " has ", count, " entries; the limit is ", max_durations);
  return {&present(given, name), given + count};
}

/// Null means the defaults.
inline RnntOptions options_of(const transduct_rnnt_options* options) {
  if (options == nullptr) return {};
  const auto given =
      read_sized(options, "options", offsetof(transduct_rnnt_options, fastemit_lambda));
  return {.clamp = given.clamp,
          .fused_log_softmax = given.log_probs == 0,
          .allow_blank_label = given.allow_blank_label != 0,
          .zero_infinity = given.zero_infinity != 0,
          .validate = given.skip_validation == 0,
          .fastemit_lambda = given.fastemit_lambda,
          .delay_penalty = given.delay_penalty,
          .topology = static_cast<Topology>(given.topology),
          .hat = given.hat != 0,
          .durations = durations_of(given.durations, given.duration_count, "durations"),
          .big_blank_durations =
              durations_of(given.big_blank_durations, given.big_blank_count, "big_blank_durations"),
          .sigma = given.sigma};
}

}  // namespace transduct::detail
