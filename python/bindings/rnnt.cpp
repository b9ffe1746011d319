// Binds the loss of stored logits as `_core.RnntCall`. Constructing one checks the shapes and the
// options, and reads no data. Python then allocates the outputs and the workspace, and runs it.
#include "loss_call.hpp"

namespace transduct::python {
namespace {

using namespace nb::literals;

/// An `RnntPlan` together with the tensors that it was made for.
class RnntCall {
 public:
  RnntCall(View logits, IntegerViews integers, const nb::dict& options, Execution execution,
           MaybeView range_starts, MaybeView gradient)
      : logits_(std::move(logits)),
        integers_(std::move(integers)),
        range_starts_(std::move(range_starts)),
        gradient_(std::move(gradient)),
        execution_(std::move(execution)),
        plan_({.logits = logits_.layout,
               .targets = integers_.targets.layout,
               .logit_lengths = integers_.logit_lengths.layout,
               .target_lengths = integers_.target_lengths.layout,
               .gradient = layout_of(gradient_),
               .windows = layout_of(integers_.windows),
               .range_starts = layout_of(range_starts_)},
              blank_of(options), loss_options_of(options)) {}

  std::size_t workspace_size() const { return plan_.workspace_size(); }

  /// Calls the plan's `run`, `forward` or `backward`.
  template <auto phase>
  void call(const View& workspace, const MaybeView& loss, const MaybeView& upstream) const {
    auto buffers = shared_buffers<RnntBuffers>(integers_, workspace);
    buffers.logits = logits_.address;
    buffers.range_starts = address_of(range_starts_);
    buffers.gradient = address_of(gradient_);
    buffers.loss = address_of(loss);
    buffers.upstream = address_of(upstream);
    execution_.run(logits_.layout.device, buffers, [&](const auto& observed, const Stream& stream) {
      (plan_.*phase)(observed, stream);
    });
  }

  /// `posteriors` and `label_frames` are row-major outputs.
  void read_lattices(const View& workspace, const MaybeView& posteriors,
                     const MaybeView& label_frames) const {
    const LatticeOutputs outputs{
        .frames = posteriors ? posteriors->layout.shape.at(1) : 0,
        .columns = posteriors ? posteriors->layout.shape.at(2) : 0,
        .posteriors = address_of(posteriors),
        .label_frames = static_cast<std::int64_t*>(address_of(label_frames))};
    const auto buffers = shared_buffers<RnntBuffers>(integers_, workspace);
    execution_.run(logits_.layout.device, buffers, [&](const auto& observed, const Stream& stream) {
      plan_.read_lattices(observed, outputs, stream);
    });
  }

 private:
  View logits_;
  IntegerViews integers_;
  MaybeView range_starts_, gradient_;
  Execution execution_;
  RnntPlan plan_;
};

void bind_shared_arguments(nb::module_& module) {
  nb::class_<IntegerViews>(module, "IntegerViews")
      .def(nb::init<View, View, View, MaybeView>(), "targets"_a, "logit_lengths"_a,
           "target_lengths"_a, "windows"_a.none())
      .def_prop_ro("batch",
                   [](const IntegerViews& self) { return self.logit_lengths.layout.shape.at(0); });
  nb::class_<Execution>(module, "Execution")
      .def(nb::init<std::uintptr_t, int, nb::object>(), "cuda_stream"_a, "torch_threads"_a,
           "stage_range"_a.none());
  nb::class_<WorkspaceFormula>(module, "WorkspaceFormula")
      .def_ro("fixed", &WorkspaceFormula::fixed)
      .def_ro("per_utterance", &WorkspaceFormula::per_utterance)
      .def_ro("per_label_slot", &WorkspaceFormula::per_label_slot)
      .def_ro("per_cell", &WorkspaceFormula::per_cell);
}

}  // namespace

void bind_rnnt(nb::module_& module) {
  bind_shared_arguments(module);
  nb::class_<RnntCall> call(module, "RnntCall");
  const auto add_phase = [&](const char* name, auto method) {
    call.def(name, method, "workspace"_a, "loss"_a = nb::none(), "upstream"_a = nb::none());
  };
  add_phase("run", &RnntCall::call<&RnntPlan::run>);
  add_phase("forward", &RnntCall::call<&RnntPlan::forward>);
  add_phase("backward", &RnntCall::call<&RnntPlan::backward>);
  call.def(nb::init<View, IntegerViews, const nb::dict&, Execution, MaybeView, MaybeView>(),
           "logits"_a, "integers"_a, "options"_a, "execution"_a, "range_starts"_a = nb::none(),
           "gradient"_a = nb::none())
      .def_prop_ro("workspace_size", &RnntCall::workspace_size)
      .def("read_lattices", &RnntCall::read_lattices, "workspace"_a, "posteriors"_a = nb::none(),
           "label_frames"_a = nb::none())
      .def_static("workspace_formula", [](const nb::dict& options, bool float64) {
        return RnntPlan::workspace_formula(float64 ? DType::float64 : DType::float32,
                                           loss_options_of(options));
      });
}

}  // namespace transduct::python
