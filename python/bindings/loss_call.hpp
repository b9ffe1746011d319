// What a call of the plain loss and one of the fused loss share.
#pragma once

#include <nanobind/stl/optional.h>

#include "long_call.hpp"
#include "loss_options.hpp"
#include "torch_threads.hpp"

namespace transduct::python {

using MaybeView = std::optional<View>;

inline void* address_of(const MaybeView& view) { return view ? view->address : nullptr; }

inline std::optional<Layout> layout_of(const MaybeView& view) {
  return view ? std::optional(view->layout) : std::nullopt;
}

/// The integers that every loss takes.
struct IntegerViews {
  View targets, logit_lengths, target_lengths;
  MaybeView windows;
};

/// Where a call runs: on the caller's CUDA stream, or on the CPU's threads.
struct Execution {
  std::uintptr_t cuda_stream;
  int torch_threads;       // If not 0, this many of PyTorch's threads are used in place of ours.
  nb::object stage_range;  // As for `run_long_call`.

  /// While the result lives, plans are made for PyTorch's threads and run on them, if asked.
  std::optional<detail::ScopedTeam> use_threads() const {
    if (torch_threads == 0) return std::nullopt;
    return std::optional<detail::ScopedTeam>(std::in_place, torch_team(torch_threads));
  }

  /// Calls `work(buffers, stream)` through `run_long_call`, whose observer goes in the buffers.
  template <class Buffers, class Work>
  void run(Device device, Buffers buffers, const Work& work) const {
    run_long_call(stage_range, [&](const Observer& observer) {
      const auto threads = use_threads();
      auto* handle = reinterpret_cast<void*>(cuda_stream);
      buffers.observer = observer;
      work(buffers, device.is_cuda() ? Stream::wrap_cuda(handle, device.index) : Stream());
    });
  }
};

/// Points the `RnntBuffers` or `JointBuffers` at the integers and at a workspace of bytes.
template <class Buffers>
Buffers shared_buffers(const IntegerViews& integers, const View& workspace) {
  Buffers buffers;
  buffers.targets = integers.targets.address;
  buffers.logit_lengths = integers.logit_lengths.address;
  buffers.target_lengths = integers.target_lengths.address;
  buffers.windows = address_of(integers.windows);
  buffers.workspace = workspace.address;
  buffers.workspace_size = workspace.layout.shape.at(0);
  return buffers;
}

}  // namespace transduct::python
