// Binds the fused loss as `_core.JointCall`. Python passes a `View` of every array, the outputs and
// the workspace included, so nothing here depends on a framework. The caller is _loss/joint.py.
#include <cstring>

#include "gil.hpp"
#include "loss_call.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::python {
namespace {

using namespace nb::literals;

/// The fused joiner's four float inputs.
struct JoinerViews {
  View encoder_out, predictor_out, weight;
  MaybeView bias;
};

/// Memory for the gradients of those inputs. A missing one is not computed.
struct GradientViews {
  MaybeView encoder_out, predictor_out, weight, bias;
};

/// An `ExternalJoiner` in Python. `reduce(cells, shortlist, blank)` gets copies of the two lists as
/// bytearrays, and returns a row-major view of the cells' reduced rows.
struct PythonJoiner {
  nb::object reduce;
  bool takes_shortlists;
  std::int64_t row_width;

  void answer(const RowRequest& request, DType dtype) const {
    const GilHeld held;
    const auto bytes = [](auto items) { return nb::bytearray(items.data(), items.size_bytes()); };
    const View rows =
        nb::cast<View>(reduce(bytes(request.cells), bytes(request.shortlist), request.blank));
    const std::vector<std::int64_t> shape{std::ssize(request.cells), row_width};
    detail::require(rows.layout.shape == shape && rows.layout.dtype == dtype,
                    "the joiner's reduced rows have the wrong shape or dtype");
    std::memcpy(request.rows, rows.address, shape[0] * shape[1] * size_of(dtype));
  }
};

JointPlan plan_of(const JoinerViews& inputs, const IntegerViews& integers, const nb::dict& options,
                  const Execution& execution) {
  const auto threads = execution.use_threads();
  return {{.encoder_out = inputs.encoder_out.layout,
           .predictor_out = inputs.predictor_out.layout,
           .weight = inputs.weight.layout,
           .bias = layout_of(inputs.bias),
           .targets = integers.targets.layout,
           .logit_lengths = integers.logit_lengths.layout,
           .target_lengths = integers.target_lengths.layout,
           .windows = layout_of(integers.windows)},
          blank_of(options),
          joint_options_of(options)};
}

/// A `JointPlan` together with the tensors that it was made for.
class JointCall {
 public:
  JointCall(JoinerViews inputs, IntegerViews integers, const nb::dict& options, Execution execution)
      : inputs_(std::move(inputs)),
        integers_(std::move(integers)),
        execution_(std::move(execution)),
        plan_(plan_of(inputs_, integers_, options, execution_)) {}

  std::size_t workspace_size() const { return plan_.workspace_size(); }
  std::size_t scratch_size() const { return plan_.scratch_size(); }
  const char* loss_dtype() const { return name_of(plan_.loss_dtype()); }

  /// Calls the plan's `run`, `forward` or `backward`.
  template <auto phase>
  void call(const View& workspace, const View& scratch, const MaybeView& loss,
            const std::optional<GradientViews>& gradients, const MaybeView& upstream,
            std::uint64_t seed, const MaybeView& seed_offset, const PythonJoiner* joiner) const {
    JointBuffers buffers = buffers_for(workspace, scratch, loss, seed_offset, joiner);
    if (gradients) {
      buffers.encoder_gradient = address_of(gradients->encoder_out);
      buffers.predictor_gradient = address_of(gradients->predictor_out);
      buffers.weight_gradient = address_of(gradients->weight);
      buffers.bias_gradient = address_of(gradients->bias);
    }
    buffers.upstream = address_of(upstream);
    buffers.seed = seed;
    execution_.run(device(), buffers, [&](const auto& observed, const Stream& stream) {
      (plan_.*phase)(observed, stream);
    });
  }

  /// The outputs are row-major.
  void align(const View& workspace, const View& scratch, const View& loss,
             const MaybeView& seed_offset, const MaybeView& occupancy,
             const MaybeView& label_frames, const MaybeView& label_durations,
             const MaybeView& label_confidences, const PythonJoiner* joiner) const {
    const LatticeOutputs outputs{
        .frames = occupancy ? occupancy->layout.shape.at(1) : 0,
        .columns = occupancy ? occupancy->layout.shape.at(2) : 0,
        .occupancy = address_of(occupancy),
        .label_frames = static_cast<std::int64_t*>(address_of(label_frames)),
        .label_durations = static_cast<std::int64_t*>(address_of(label_durations)),
        .label_confidences = address_of(label_confidences)};
    execution_.run(device(), buffers_for(workspace, scratch, loss, seed_offset, joiner),
                   [&](const auto& observed, const Stream& stream) {
                     plan_.align(observed, outputs, stream);
                   });
  }

  JointStatistics statistics(const View& workspace) const {
    const auto buffers = shared_buffers<JointBuffers>(integers_, workspace);
    JointStatistics found;
    execution_.run(device(), buffers, [&](const auto& observed, const Stream& stream) {
      found = plan_.statistics(observed, stream);
    });
    return found;
  }

  /// The outputs are row-major.
  void read_kept_cells(const View& workspace, const View& cells, const View& rows,
                       const View& nan_rows) const {
    const KeptCells kept{.count = cells.layout.shape.at(0),
                         .cells = static_cast<JoinerCell*>(cells.address),
                         .rows = rows.address,
                         .nan_rows = static_cast<std::int32_t*>(nan_rows.address)};
    execution_.run(
        device(), shared_buffers<JointBuffers>(integers_, workspace),
        [&](const auto& buffers, const Stream&) { plan_.read_kept_cells(buffers, kept); });
  }

  /// `cells` and `mask` are row-major.
  void write_dropout_mask(std::uint64_t seed, const View& cells, const View& mask) const {
    const std::span listed(static_cast<const JoinerCell*>(cells.address), cells.layout.shape.at(0));
    execution_.run(device(), JointBuffers{}, [&](const auto&, const Stream&) {
      plan_.write_dropout_mask(seed, listed, static_cast<bool*>(mask.address));
    });
  }

 private:
  Device device() const { return inputs_.encoder_out.layout.device; }

  JointBuffers buffers_for(const View& workspace, const View& scratch, const MaybeView& loss,
                           const MaybeView& seed_offset, const PythonJoiner* joiner) const {
    auto buffers = shared_buffers<JointBuffers>(integers_, workspace);
    buffers.encoder_out = inputs_.encoder_out.address;
    buffers.predictor_out = inputs_.predictor_out.address;
    buffers.weight = inputs_.weight.address;
    buffers.bias = address_of(inputs_.bias);
    buffers.loss = address_of(loss);
    buffers.seed_offset = static_cast<const std::uint64_t*>(address_of(seed_offset));
    buffers.scratch = scratch.address;
    buffers.scratch_size = scratch.layout.shape.at(0);
    if (joiner != nullptr) {
      buffers.joiner.takes_shortlists = joiner->takes_shortlists;
      buffers.joiner.reduce = [joiner, dtype = plan_.loss_dtype()](const RowRequest& request) {
        joiner->answer(request, dtype);
      };
    }
    return buffers;
  }

  JoinerViews inputs_;
  IntegerViews integers_;
  Execution execution_;
  JointPlan plan_;
};

}  // namespace

void bind_joint(nb::module_& module) {
  nb::class_<JoinerViews>(module, "JoinerViews")
      .def(nb::init<View, View, View, MaybeView>(), "encoder_out"_a, "predictor_out"_a, "weight"_a,
           "bias"_a = nb::none());
  nb::class_<GradientViews>(module, "GradientViews")
      .def(nb::init<MaybeView, MaybeView, MaybeView, MaybeView>(), "encoder_out"_a = nb::none(),
           "predictor_out"_a = nb::none(), "weight"_a = nb::none(), "bias"_a = nb::none());
  nb::class_<PythonJoiner>(module, "ExternalJoiner")
      .def(nb::init<nb::object, bool, std::int64_t>(), "reduce"_a, "takes_shortlists"_a,
           "row_width"_a);
  nb::class_<JointStatistics>(module, "JointStatistics")
      .def_ro("backward_cells", &JointStatistics::backward_cells)
      .def_ro("exact_cells", &JointStatistics::exact_cells);

  nb::class_<JointCall> call(module, "JointCall");
  const auto add_phase = [&](const char* name, auto method) {
    call.def(name, method, "workspace"_a, "scratch"_a, "loss"_a = nb::none(),
             "gradients"_a = nb::none(), "upstream"_a = nb::none(), "seed"_a = 0,
             "seed_offset"_a = nb::none(), "joiner"_a = nb::none());
  };
  add_phase("run", &JointCall::call<&JointPlan::run>);
  add_phase("forward", &JointCall::call<&JointPlan::forward>);
  add_phase("backward", &JointCall::call<&JointPlan::backward>);
  call.def(nb::init<JoinerViews, IntegerViews, const nb::dict&, Execution>(), "inputs"_a,
           "integers"_a, "options"_a, "execution"_a)
      .def_prop_ro("workspace_size", &JointCall::workspace_size)
      .def_prop_ro("scratch_size", &JointCall::scratch_size)
      .def_prop_ro("loss_dtype", &JointCall::loss_dtype)
      .def("align", &JointCall::align, "workspace"_a, "scratch"_a, "loss"_a, "seed_offset"_a.none(),
           "occupancy"_a = nb::none(), "label_frames"_a = nb::none(),
           "label_durations"_a = nb::none(), "label_confidences"_a = nb::none(),
           "joiner"_a = nb::none())
      .def("read_kept_cells", &JointCall::read_kept_cells)
      .def("write_dropout_mask", &JointCall::write_dropout_mask)
      .def("statistics", &JointCall::statistics)
      .def_static("workspace_formula", [](const nb::dict& options, bool float64, bool cuda) {
        return JointPlan::workspace_formula(float64 ? DType::float64 : DType::float32,
                                            cuda ? Device::cuda() : Device::cpu(),
                                            joint_options_of(options));
      });
}

}  // namespace transduct::python
