// Each option of the losses and of the decoder: its name in Python, and its field in the C++ and in
// the C struct. The C API and the Python bindings both convert options by walking this table.
#pragma once

#include "transduct/c/decoder.h"
#include "transduct/c/joint.h"
#include "transduct/decoder.hpp"
#include "transduct/joint.hpp"

namespace transduct::detail {

/// A C flag that says the opposite of the C++ one, so that zero is its default.
struct Negated {
  int32_t transduct_rnnt_options::* flag;
};

/// A list in C.
struct Counted {
  const int64_t* transduct_rnnt_options::* values;
  size_t transduct_rnnt_options::* count;
};

/// The decoder's hotwords in C, where they take three fields.
struct Phrases {};

/// Calls `visit(name, cpp_field, c_field)` for the options of every loss.
template <class Visit>
void for_each_loss_option(const Visit& visit) {
  using Cpp = RnntOptions;
  using C = transduct_rnnt_options;
  visit("clamp", &Cpp::clamp, &C::clamp);
  visit("fused_log_softmax", &Cpp::fused_log_softmax, Negated{&C::log_probs});
  visit("allow_blank_label", &Cpp::allow_blank_label, &C::allow_blank_label);
  visit("zero_infinity", &Cpp::zero_infinity, &C::zero_infinity);
  visit("validate", &Cpp::validate, Negated{&C::skip_validation});
  visit("fastemit_lambda", &Cpp::fastemit_lambda, &C::fastemit_lambda);
  visit("delay_penalty", &Cpp::delay_penalty, &C::delay_penalty);
  visit("topology", &Cpp::topology, &C::topology);
  visit("hat", &Cpp::hat, &C::hat);
  visit("durations", &Cpp::durations, Counted{&C::durations, &C::duration_count});
  visit("big_blank_durations", &Cpp::big_blank_durations,
        Counted{&C::big_blank_durations, &C::big_blank_count});
  visit("sigma", &Cpp::sigma, &C::sigma);
  visit("ignore_durations", &Cpp::ignore_durations, &C::ignore_durations);
  visit("best_path", &Cpp::best_path, &C::best_path);
}

/// The same for the options that only the fused joiner has.
template <class Visit>
void for_each_joiner_option(const Visit& visit) {
  using Cpp = JointOptions;
  using C = transduct_joint_options;
  visit("activation", &Cpp::activation, &C::activation);
  visit("negative_slope", &Cpp::negative_slope, &C::negative_slope);
  visit("dropout", &Cpp::dropout, &C::dropout);
  visit("tolerance", &Cpp::tolerance, &C::tolerance);
  visit("product_dtype", &Cpp::product_dtype, &C::product_dtype);
  visit("allow_tf32", &Cpp::allow_tf32, &C::allow_tf32);
  visit("scratch_limit", &Cpp::scratch_limit, &C::scratch_limit);
}

/// The same for the decoder's search.
template <class Visit>
void for_each_decoder_option(const Visit& visit) {
  using Cpp = DecoderOptions;
  using C = transduct_decoder_options;
  visit("beam", &Cpp::beam, &C::beam);
  visit("max_symbols", &Cpp::max_symbols, &C::max_symbols);
  visit("hotwords", &Cpp::hotwords, Phrases{});
  visit("hotword_boost", &Cpp::hotword_boost, &C::hotword_boost);
  visit("weight_dtype", &Cpp::weight_dtype, &C::weight_dtype);
  visit("restart_after", &Cpp::restart_after, &C::restart_after);
}

/// A decoder's model, as far as the options of the loss that trained it describe it.
inline DecoderModel model_trained_with(const RnntOptions& loss) {
  return {.topology = loss.topology,
          .hat = loss.hat,
          .durations = loss.durations,
          .big_blank_durations = loss.big_blank_durations};
}

}  // namespace transduct::detail
