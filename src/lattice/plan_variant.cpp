// Checks the options that choose a member of the family. The losses and the decoder share this.
#include <algorithm>
#include <cmath>

#include "kernels/tensor_checks.hpp"
#include "lattice/plan.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail {
namespace {

void check_durations(const std::vector<int64_t>& given, const char* name, int64_t shortest) {
  require(given.size() <= max_durations, name, " has ", given.size(), " entries; the limit is ",
          max_durations);
  for (const int64_t duration : given) {
    if (duration < shortest || duration > max_extent) {
      fail(ErrorCode::invalid_argument, name, " is ", describe(given), ", but each must be from ",
           shortest, " to ", max_extent);
    }
    require(std::count(given.begin(), given.end(), duration) == 1, name, " repeats ", duration);
  }
  require(*std::max_element(given.begin(), given.end()) > 0, name,
          " is all zero, but a blank needs a duration of at least 1");
}

void refuse_together(bool both, const char* one, const char* other) {
  require(!both, one, " can't combine with ", other);
}

void check_variant(const RnntOptions& options, bool windowed) {
  const double lambda = options.fastemit_lambda;
  require(std::isfinite(lambda) && lambda >= 0, "fastemit_lambda is ", lambda,
          ", but must be finite and not negative");
  require(std::isfinite(options.delay_penalty), "delay_penalty is ", options.delay_penalty);
  require(std::isfinite(options.sigma), "sigma is ", options.sigma);
  require(options.topology >= Topology::regular && options.topology <= Topology::constrained,
          "topology is ", static_cast<int>(options.topology), ", which is unknown");
  refuse_together(options.hat && !options.fused_log_softmax, "hat", "fused_log_softmax=False");
  refuse_together(options.hat && options.allow_blank_label, "hat", "allow_blank_label");

  const bool tdt = !options.durations.empty(), multi_blank = !options.big_blank_durations.empty();
  require(tdt || !options.ignore_durations, "ignore_durations needs durations");
  if (!tdt && !multi_blank) return;
  const char* name = tdt ? "durations" : "big_blank_durations";
  refuse_together(tdt && multi_blank, name, "big_blank_durations");
  refuse_together(options.hat, name, "hat");
  refuse_together(windowed, name, "windows");
  refuse_together(options.topology != Topology::regular, name, "a topology other than regular");
  refuse_together(!options.fused_log_softmax, name, "fused_log_softmax=False");
  check_durations(tdt ? options.durations : options.big_blank_durations, name, tdt ? 0 : 1);
}

}  // namespace

Variant plan_variant(const RnntOptions& options, bool windowed) {
  check_variant(options, windowed);
  return variant_of(options, windowed);
}

Vocabulary plan_vocabulary(const Variant& variant, int32_t symbols, int64_t blank,
                           const char* name) {
  const int32_t count = variant.duration_count;
  const bool multi_blank = variant.kind == Durations::big_blanks;
  const int32_t tokens = multi_blank ? symbols : symbols - count;
  require(tokens > 0, name, " has ", symbols, " symbols, but needs more than the ", count,
          " that durations take");
  require(blank >= -tokens && blank < tokens, "blank is ", blank, ", outside the vocabulary of ",
          tokens, " symbols");
  const auto column = static_cast<int32_t>(blank < 0 ? blank + tokens : blank);
  require(!multi_blank || column >= count, "blank is ", column, ", but big_blank_durations needs ",
          count, " columns below it");
  return {tokens, column};
}

}  // namespace transduct::detail
