#include "decode/networks/arcs.hpp"

#include "lattice/plan.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::decode {
namespace {

Variant checked_variant(const DecoderModel& model) {
  require(model.topology != Topology::constrained,
          "topology must be regular or modified; decode a constrained model as modified");
  const Variant variant = plan_variant({.topology = model.topology,
                                        .hat = model.hat,
                                        .durations = model.durations,
                                        .big_blank_durations = model.big_blank_durations},
                                       /*windowed=*/false);
  for (const int32_t duration : std::span(variant.durations, variant.duration_count)) {
    require(duration <= max_decoder_duration,
            variant.kind == Durations::tokens ? "durations" : "big_blank_durations", " holds ",
            duration, ", but the decoder's limit is ", max_decoder_duration);
  }
  return variant;
}

}  // namespace

ArcRules::ArcRules(const DecoderModel& model, int64_t outputs) : variant(checked_variant(model)) {
  const Vocabulary vocabulary =
      plan_vocabulary(variant, static_cast<int32_t>(outputs), model.blank, "weight");
  tokens = vocabulary.tokens;
  blank = vocabulary.blank;
  for (int32_t k = 0; k < variant.arc_count(); ++k) {
    const Arc arc = variant.arc(k);
    if (!arc.exists()) continue;
    (arc.labels == 0 ? blank_arcs : label_arcs).push_back({arc.frames, variant.duration_of(k)});
  }
  shortest_blank = std::ranges::min(blank_arcs, {}, &ArcKind::duration).duration;
  shortest_label = std::ranges::min(label_arcs, {}, &ArcKind::duration).duration;
  // After TDT's longest label there must still be room for the blank that ends the path.
  const int32_t longest = std::ranges::max(blank_arcs, {}, &ArcKind::duration).duration;
  reach = longest + (durations() > 0 ? shortest_blank : 0);
}

}  // namespace transduct::detail::decode
