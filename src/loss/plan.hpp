#pragma once

#include "lattice/problem.hpp"
#include "transduct/rnnt.hpp"

namespace transduct::detail {

/// What the Python package asks for beyond the public options.
struct Extensions {
  bool best_path = false;
  /// The plain loss, on logits that have TDT's columns.
  bool ignore_durations = false;
  /// [B, T], on the logits' device. The logits are pruned: row r of a frame is column start + r.
  std::optional<Layout> starts{};
};

/// Checks all that can be checked without the data.
Problem plan_problem(const RnntLayouts& layouts, int64_t blank, const RnntOptions& options,
                     const Extensions& extensions = {});

Variant plan_variant(const RnntOptions& options, bool windowed, const Extensions& extensions);

/// Sets the vocabulary of a problem whose variant is planned. `source` names what has the symbols.
void plan_vocabulary(Problem& problem, int32_t symbols, int64_t blank, const char* source);

}  // namespace transduct::detail
