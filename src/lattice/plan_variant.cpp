// Checks the options that choose a member of the family.
#include <algorithm>
#include <cmath>

#include "loss/plan.hpp"
#include "kernels/tensor_checks.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail {
namespace {

void plan_durations(Variant& variant, const std::vector<int64_t>& given, const char* name,
                    int64_t shortest) {
  require(given.size() <= max_durations, name, " has ", given.size(), " entries; the limit is ",
          max_durations);
  for (const int64_t duration : given) {
    if (duration < shortest || duration > max_extent) {
      fail(ErrorCode::invalid_argument, name, " is ", describe(given), ", but each must be from ",
           shortest, " to ", max_extent);
    }
    require(std::count(given.begin(), given.end(), duration) == 1, name, " repeats ", duration);
    variant.durations[variant.duration_count++] = static_cast<int32_t>(duration);
  }
  require(*std::max_element(given.begin(), given.end()) > 0, name,
          " is all zero, but a blank needs a duration of at least 1");
}

void refuse_together(bool both, const char* one, const char* other) {
  require(!both, one, " can't combine with ", other);
}

}  // namespace

Variant plan_variant(const RnntOptions& options, bool windowed, const Extensions& extensions) {
  const double lambda = options.fastemit_lambda;
  require(std::isfinite(lambda) && lambda >= 0, "fastemit_lambda is ", lambda,
          ", but must be finite and not negative");
  require(std::isfinite(options.delay_penalty), "delay_penalty is ", options.delay_penalty);
  require(std::isfinite(options.sigma), "sigma is ", options.sigma);
  require(options.topology >= Topology::regular && options.topology <= Topology::constrained,
          "topology is ", static_cast<int>(options.topology), ", which is unknown");
  Variant variant{};
  variant.label_weight = 1 + lambda;
  variant.delay_penalty = options.delay_penalty;
  variant.sigma = options.sigma;
  variant.label_takes_frame = options.topology != Topology::regular;
  variant.label_pays_blank = options.topology == Topology::constrained;
  variant.hat = options.hat;
  variant.windowed = windowed;
  variant.best_path = extensions.best_path;
  refuse_together(options.hat && !options.fused_log_softmax, "hat", "fused_log_softmax=False");
  refuse_together(options.hat && options.allow_blank_label, "hat", "allow_blank_label");

  const bool tdt = !options.durations.empty(), multi_blank = !options.big_blank_durations.empty();
  if (!tdt && !multi_blank) return variant;
  const char* name = tdt ? "durations" : "big_blank_durations";
  refuse_together(tdt && multi_blank, name, "big_blank_durations");
  refuse_together(options.hat, name, "hat");
  refuse_together(windowed, name, "windows");
  refuse_together(variant.label_takes_frame, name, "a topology other than regular");
  refuse_together(!options.fused_log_softmax, name, "fused_log_softmax=False");
  plan_durations(variant, tdt ? options.durations : options.big_blank_durations, name, tdt ? 0 : 1);
  variant.kind = tdt ? Durations::tokens : Durations::big_blanks;
  if (tdt && extensions.ignore_durations) {
    variant.kind = Durations::ignored;
    variant.sigma = 0;
  }
  return variant;
}

}  // namespace transduct::detail
