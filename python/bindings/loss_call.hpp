// What a call of the plain loss and one of the fused loss share.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "loss/plan.hpp"
#include "lattice/workspace.hpp"
#include "torch_threads.hpp"
#include "view.hpp"

namespace transduct::python {

/// The targets, logit lengths, target lengths and windows.
using IntegerViews = std::tuple<const View*, const View*, const View*, std::optional<const View*>>;

using Durations = std::vector<std::int64_t>;
/// The fields of `transduct._options.Options`.
using OptionFields = std::tuple<std::int64_t, double, bool, bool, bool, bool, double, double, int,
                                bool, Durations, Durations, double, bool, bool>;

struct LossOptions {
  std::int64_t blank = 0;
  RnntOptions rnnt;
  detail::Extensions extensions;

  explicit LossOptions(const OptionFields& fields) {
    int topology = 0;
    std::tie(blank, rnnt.clamp, rnnt.fused_log_softmax, rnnt.allow_blank_label, rnnt.zero_infinity,
             rnnt.validate, rnnt.fastemit_lambda, rnnt.delay_penalty, topology, rnnt.hat,
             rnnt.durations, rnnt.big_blank_durations, rnnt.sigma, extensions.ignore_durations,
             extensions.best_path) = fields;
    rnnt.topology = static_cast<Topology>(topology);
  }

  detail::Variant variant() const { return detail::plan_variant(rnnt, false, extensions); }
};

inline void* address_of(const View* view) { return view ? view->address : nullptr; }

inline std::optional<Layout> layout_of(const View* view) {
  return view ? std::optional(view->layout) : std::nullopt;
}

inline auto as_tuple(const detail::WorkspaceTerms& terms) {
  return std::tuple(terms.fixed, terms.per_utterance, terms.per_label_slot, terms.per_cell);
}

/// Calls `work(stream)` without the GIL, on the caller's CUDA stream or PyTorch's threads.
template <class Work>
void run_released(Device device, std::uintptr_t cuda_stream, int torch_threads, const Work& work) {
  const nb::gil_scoped_release unlocked;
  std::optional<detail::ScopedTeam> team;
  Stream stream;
  if (device.is_cuda()) {
    stream = Stream::wrap_cuda(reinterpret_cast<void*>(cuda_stream), device.index);
  } else if (torch_threads > 0) {
    team.emplace(torch_team(torch_threads));
  }
  work(stream);
}

}  // namespace transduct::python
