#include "lattice/fault.hpp"

#include "runtime/errors/fail.hpp"

namespace transduct::detail {

void throw_fault(const Problem& problem, const Fault& fault) {
  constexpr auto code = ErrorCode::invalid_argument;
  const auto [kind, b, position, value, last] = fault;
  if (kind == Fault::row_count) {
    fail(code, "packed logits have ", problem.rows, " rows, but logit_lengths and target_lengths ",
         "need ", value, ", the sum of T * (U + 1) over the utterances");
  }
  if (kind == Fault::window) {
    fail(code, "windows: label ", position, " of utterance ", b, " has the reversed window [",
         value, ", ", last, "]");
  }
  if (kind == Fault::label) {
    if (value == problem.blank) {
      fail(code, "targets: label ", position, " of utterance ", b, " is ", value,
           ", which is blank. Check the blank argument, or pass allow_blank_label");
    }
    if (value >= 0 && value < problem.tokens) {
      fail(code, "targets: label ", position, " of utterance ", b, " is ", value,
           ", which is a big blank. Those are the columns just below blank");
    }
    fail(code, "targets: label ", position, " of utterance ", b, " is ", value,
         ", outside the vocabulary of ", problem.tokens, " symbols");
  }
  const char* name = kind == Fault::logit_length ? "logit_lengths" : "target_lengths";
  if (value < 0) fail(code, name, ": utterance ", b, " has the negative length ", value);
  if (kind == Fault::logit_length) {
    fail(code, name, ": utterance ", b, " has ", value, " frames, but ",
         problem.packed ? "the limit is " : problem.names.frames_fit, problem.frames);
  }
  if (value > problem.label_slots) {
    fail(code, name, ": utterance ", b, " has ", value, " labels, but targets hold ",
         problem.label_slots);
  }
  if (problem.variant.windowed && (problem.packed || problem.pruned || value < problem.columns)) {
    fail(code, name, ": utterance ", b, " has ", value, " labels, but windows hold ",
         problem.max_labels);
  }
  fail(code, name, ": utterance ", b, " has ", value, " labels, but ", problem.names.columns_axis,
       " is ", problem.columns, "; it needs one more than the labels");
}

void check_integers(const Problem& problem) {
  int64_t cells = 0;
  for (int32_t b = 0; b < problem.batch; ++b) {
    const Fault fault = check_lengths(problem, b);
    if (fault.kind != Fault::none) throw_fault(problem, fault);
    const int64_t labels = problem.target_lengths.at(b);
    for (int64_t u = 0; u < labels; ++u) {
      const Fault bad_label = check_label(problem, b, u);
      if (bad_label.kind != Fault::none) throw_fault(problem, bad_label);
    }
    cells += capped_cells(problem.logit_lengths.at(b) * (labels + 1));
  }
  if (problem.packed && cells != problem.rows) {
    throw_fault(problem, {Fault::row_count, 0, 0, cells});
  }
}

}  // namespace transduct::detail
