#include "loss/bind.hpp"
#include "kernels/tensor_checks.hpp"
#include "loss_call.hpp"

namespace transduct::python {
namespace {

using namespace nb::literals;

/// A plan together with the inputs that it was made for.
class RnntCall {
 public:
  RnntCall(const View& logits, const IntegerViews& integers, const View* starts,
           const View* gradient, const OptionFields& fields)
      : starts_(address_of(starts)) {
    const auto& [targets, logit_lengths, target_lengths, maybe_windows] = integers;
    const View* windows = maybe_windows.value_or(nullptr);
    LossOptions options(fields);
    options.extensions.starts = layout_of(starts);
    problem_ =
        detail::plan_problem({logits.layout, targets->layout, logit_lengths->layout,
                              target_lengths->layout, layout_of(gradient), layout_of(windows)},
                             options.blank, options.rnnt, options.extensions);
    inputs_ = {.logits = logits.address,
               .targets = targets->address,
               .logit_lengths = logit_lengths->address,
               .target_lengths = target_lengths->address,
               .gradient = address_of(gradient),
               .windows = address_of(windows)};
    has_gradient_ = gradient != nullptr;
  }

  std::size_t workspace_size() const { return detail::workspace_size(problem_); }

  /// Forward if there is a `loss`, and backward if the plan has a gradient. `posteriors` is
  /// row-major [B, T, U+1, 2], in the loss's dtype.
  void run(const View& workspace, const View* loss, const View* upstream, const View* posteriors,
           std::uintptr_t cuda_stream, int torch_threads) const {
    RnntBuffers buffers = inputs_;
    buffers.loss = address_of(loss);
    buffers.upstream = address_of(upstream);
    buffers.workspace = workspace.address;
    buffers.workspace_size = workspace.layout.shape.at(0);
    detail::Job job =
        bind_job(problem_, {loss != nullptr, loss != nullptr, has_gradient_}, buffers);
    job.problem.starts.data = starts_;
    if (posteriors != nullptr) {
      const auto& shape = posteriors->layout.shape;
      job.posteriors = {posteriors->address, static_cast<std::int32_t>(shape.at(1)),
                        static_cast<std::int32_t>(shape.at(2))};
    }
    run_released(problem_.device, cuda_stream, torch_threads,
                 [&](const Stream& stream) { submit(job, stream); });
  }

 private:
  detail::Problem problem_{};
  RnntBuffers inputs_;
  const void* starts_;
  bool has_gradient_;
};

}  // namespace

void bind_rnnt(nb::module_& module) {
  nb::class_<RnntCall>(module, "RnntCall")
      .def(nb::init<const View&, const IntegerViews&, const View*, const View*,
                    const OptionFields&>(),
           "logits"_a, "integers"_a, "starts"_a.none(), "gradient"_a.none(), "options"_a)
      .def_prop_ro("workspace_size", &RnntCall::workspace_size)
      .def("run", &RnntCall::run, "workspace"_a, "loss"_a.none(), "upstream"_a.none(),
           "posteriors"_a.none(), "cuda_stream"_a, "torch_threads"_a);
  module.def("workspace_terms", [](const OptionFields& fields, bool float64) {
    return as_tuple(workspace_terms(LossOptions(fields).variant(), float64));
  });
  module.def("overlaps_itself", detail::overlaps_itself);
}

}  // namespace transduct::python
