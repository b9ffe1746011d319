// Planning: all the checks that need no data. The plain and the fused loss both come through here.
#pragma once

#include <initializer_list>

#include "lattice/problem.hpp"

namespace transduct::detail {

/// The integer arguments, as in `RnntLayouts`.
struct IntegerLayouts {
  const Layout& targets;
  const Layout& logit_lengths;
  const Layout& target_lengths;
  const std::optional<Layout>& windows;
  const std::optional<Layout>& range_starts;
};

/// Checks the integers' layouts, `blank` and the options, and fills in the rest of a problem. The
/// caller has set, from its float arguments: `device`, `real_dtype`, `packed`, `rows`, `frames`,
/// `columns`, `symbols`, `names` and, unless packed, `batch`.
void plan_lattices(Problem& problem, const IntegerLayouts& integers, int64_t blank,
                   const RnntOptions& options);

/// Checks the options that choose a member of the transducer family.
Variant plan_variant(const RnntOptions& options, bool windowed);

struct Vocabulary {
  int32_t tokens;  // The symbols that are not TDT's durations.
  int32_t blank;   // Counted from the first token.
};

/// Checks that `symbols` logits have room for the variant's durations and for `blank`, which counts
/// from the last token if it is negative. Errors call the argument that has the symbols `name`.
Vocabulary plan_vocabulary(const Variant& variant, int32_t symbols, int64_t blank,
                           const char* name);

/// Makes `layout_checksum` depend on more numbers. It is never 0.
void add_to_checksum(Problem& problem, std::initializer_list<int64_t> parts);

}  // namespace transduct::detail
