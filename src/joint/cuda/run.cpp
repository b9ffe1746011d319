// The order of the fused joiner's kernels.
#include "joint/confidences.hpp"
#include "joint/cuda/stages.hpp"
#include "joint/forward.hpp"
#include "lattice/cuda/stages.hpp"
#include "lattice/utterances.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::cuda {
namespace {

void clear(void* memory, int64_t bytes, cudaStream_t stream) {
  if (bytes > 0) check(cudaMemsetAsync(memory, 0, bytes, stream), "cudaMemsetAsync");
}

/// As forward.hpp describes them. None but `prepare` waits.
struct ForwardSteps {
  JointCall call;
  cudaStream_t stream;

  void prepare() const {
    const ProfiledStage range(stages::prepare);
    // If the checks throw, an earlier run's checksum must not stay in the workspace.
    clear(call.job.workspace.header, sizeof(JointHeader), stream);
    cuda::prepare(call.lattices, stream);
  }

  int64_t list(Selection selection) const {
    in_range(stages::select_cells, [&] { launch_list(call, selection, stream); });
    return call.job.problem.rows;
  }

  void make_exact(int64_t /*bound*/) const {
    in_range(stages::joiner_forward, [&] { launch_reduce(call, false, stream); });
  }

  void choose_shortlists() const {
    in_range(stages::select_cells, [&] { launch_choose_shortlists(call, stream); });
  }

  void bound() const {
    in_range(stages::shortlist, [&] { launch_reduce(call, true, stream); });
  }

  /// `wanted` is as for `sum_paths`.
  void sum(bool with_posteriors, const int32_t* wanted = nullptr) const {
    Job lattices = call.lattices;
    lattices.phases.posteriors = with_posteriors;
    in_range(stages::scores, [&] { launch_score_rows(call, wanted, stream); });
    in_range(stages::lattice, [&] { sum_paths(lattices, stream, wanted); });
  }

  void sum_for_round(int32_t round) const {
    sum(true, round == 0 ? nullptr : call.scratch.listed_counts);
  }

  void finish_sums() const {}  // The arcs of the utterances that were skipped are still there.

  void plan_round(int32_t round) const {
    in_range(stages::select_cells, [&] { launch_plan_round(call, round, stream); });
  }

  void report() const {
    const ProfiledStage range(stages::lattice);
    write_outputs(call.lattices, outputs_without_confidences(call.job), stream);
    if (call.job.outputs.label_confidences != nullptr) launch_confidences(call, stream);
  }

  void select_for_backward() const {
    const ProfiledStage range(stages::gradient);
    launch_differentiate_rows(call, stream);
    launch_list(call, Selection::to_backward, stream);
  }
};

/// The length of backward's list if the host may wait for it, and else a bound. It only spares the
/// launches that would find nothing to do.
int64_t most_listed(const JointJob& job, cudaStream_t stream) {
  const JointProblem& p = job.problem;
  if (p.validate && !is_capturing(stream)) {
    const JointHeader header = read_back(job.workspace.header, stream);
    return header.layout_checksum == p.layout_checksum ? header.listed : 0;
  }
  if (!job.phases.forward || !p.logit_lengths.on_host || !p.target_lengths.on_host) return p.rows;
  int64_t cells = 0;
  for (int32_t b = 0; b < p.batch; ++b) cells += measure_utterance(p, b).lattice.cells();
  return cells;
}

void run_backward(const JointCall& call, cudaStream_t stream) {
  const JointProblem& p = call.job.problem;
  const JointGradients& out = call.job.gradients;
  const Scratch& scratch = call.scratch;
  const auto start = [&](const void* gradient, void* sums, int64_t count) {
    if (gradient != nullptr) clear(sums, count * p.real_size(), stream);
  };
  const int64_t cells = most_listed(call.job, stream);
  launch_choose_gain(call, stream);
  start(out.encoder, scratch.encoder_sums, p.batch * p.frames * scratch.hidden);
  start(out.predictor, scratch.predictor_sums, p.batch * p.columns * scratch.hidden);
  call.job.for_each_block([&](SymbolBlock block) {
    const int64_t sum_rows = int64_t{scratch.slices} * p.tiling.block;
    start(out.weight, scratch.weight_sums, sum_rows * scratch.hidden);
    start(out.bias, scratch.bias_sums, sum_rows);
    for (Group group{0, block}; group.first < cells; group.first += p.tiling.group) {
      stop_if_cancelled();
      launch_differentiate(call, group, stream);
      launch_products(call, group, stream);
      if (out.of_inputs()) launch_add_to_inputs(call, group, stream);
    }
    launch_write_layer(call, block, stream);
  });
  launch_write_inputs(call, stream);
}

void check_card(Device device) {
  // Every card from sm_80 on gives a block this much, and no earlier card does.
  constexpr int least_shared_bytes = 99 << 10;
  if (current_card().shared_bytes_per_block < least_shared_bytes) {
    fail(ErrorCode::unsupported, "the fused joiner needs a card of sm_80 (Ampere) or later, but ",
         to_string(device), " is older");
  }
  // Code for an older card has a trap in place of each product, and a trap ends the CUDA context.
  constexpr int least_architecture = 80;
  if (const int built_for = joint_architecture(); built_for < least_architecture) {
    fail(ErrorCode::unsupported,
         "the fused joiner needs code for sm_80 or later, but this build gives ", to_string(device),
         " code for sm_", built_for, ": build again with CUDAARCHS=native");
  }
}

}  // namespace

JointHeader read_header(const JointProblem& problem, const JointHeader* header,
                        const Stream& stream) {
  const DeviceGuard guard(problem.device.index);
  return read_back(header, static_cast<cudaStream_t>(stream.cuda_handle()));
}

void submit(const JointJob& job, const Stream& stream, const Observer& observer) {
  Observation observation(observer);
  const JointProblem& p = job.problem;
  const DeviceGuard guard(p.device.index);
  check_card(p.device);
  auto* handle = static_cast<cudaStream_t>(stream.cuda_handle());
  const Scratch scratch(p, job.scratch);
  const Inputs inputs = read_inputs(p, scratch, handle);
  const auto call_for = [&](const JointJob& own) {
    return JointCall{own, own.lattice_job(), scratch, inputs};
  };
  if (job.phases.forward) {
    run_joint_forward(job, p.may_shortlist,
                      [&](const JointJob& own) { return ForwardSteps{call_for(own), handle}; });
  }
  if (job.phases.backward) {
    in_range(stages::joiner_backward, [&] { run_backward(call_for(job), handle); });
  }
  if (!stream) synchronize(handle);
}

}  // namespace transduct::detail::cuda
