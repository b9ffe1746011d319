#include "loss/bind.hpp"

#include "kernels/tensor_checks.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail {
namespace {

std::size_t element_size(const Integers& integers) {
  return integers.wide ? sizeof(int64_t) : sizeof(int32_t);
}

void bind(Integers& integers, const void* data, const char* name, bool empty) {
  check_address(data, name, empty, element_size(integers));
  integers.data = data;
}

void check_gradient_address(const Problem& p, const RnntBuffers& buffers) {
  check_address(buffers.gradient, "gradient", p.rows == 0, size_of(p.gradient_dtype));
  const auto in = reinterpret_cast<std::intptr_t>(buffers.logits);
  const auto out = reinterpret_cast<std::intptr_t>(buffers.gradient);
  const bool in_place =
      in == out && p.logits_dtype == p.gradient_dtype && p.logits_strides == p.gradient_strides;
  const bool apart = out + p.gradient_span.end <= in + p.logits_span.begin ||
                     in + p.logits_span.end <= out + p.gradient_span.begin;
  require(in_place || apart,
          "the gradient (out) overlaps logits; it must be the same tensor or lie apart from it");
}

}  // namespace

void check_stream(const Problem& p, const Stream& stream) {
  if (stream && stream.device() != p.device) {
    fail(ErrorCode::invalid_argument, "stream is on ", to_string(stream.device()), ", but ",
         p.joint ? "encoder_out" : "logits", " is on ", to_string(p.device));
  }
}

void bind_integers(Problem& p, const void* targets, const void* logit_lengths,
                   const void* target_lengths, const void* windows) {
  const bool no_labels = p.batch == 0 || p.label_slots == 0;
  bind(p.targets, targets, "targets", no_labels);
  bind(p.logit_lengths, logit_lengths, "logit_lengths", p.batch == 0);
  bind(p.target_lengths, target_lengths, "target_lengths", p.batch == 0);
  require(p.variant.windowed || windows == nullptr, "windows is set, but the plan has none");
  if (!p.variant.windowed || no_labels || p.max_labels == 0) return;
  bind(p.first_frames, windows, "windows", false);
  p.last_frames.data = static_cast<const std::byte*>(windows) +
                       p.window_stride * static_cast<int64_t>(element_size(p.last_frames));
}

Job bind_job(const Problem& problem, Phases phases, const RnntBuffers& buffers) {
  Job job{problem, phases};
  Problem& p = job.problem;
  check_address(buffers.logits, "logits", p.rows == 0, size_of(p.logits_dtype));
  check_address(buffers.workspace, "workspace", false, 16);
  require(buffers.workspace_size >= workspace_size(p), "workspace_size is ", buffers.workspace_size,
          ", but the plan needs ", workspace_size(p));
  if (phases.forward) {
    bind_integers(p, buffers.targets, buffers.logit_lengths, buffers.target_lengths,
                  buffers.windows);
    check_address(buffers.loss, "loss", p.batch == 0, p.real_size());
  }
  if (phases.backward) {
    check_gradient_address(p, buffers);
    check_address(buffers.upstream, "upstream", buffers.upstream == nullptr, p.real_size());
  }
  auto* memory = static_cast<std::byte*>(buffers.workspace);
  job.workspace = carve_workspace(p, memory, memory + utterance_bytes(p));
  job.logits = buffers.logits;
  job.loss = buffers.loss;
  job.gradient = buffers.gradient;
  job.upstream = buffers.upstream;
  return job;
}

void submit(const Job& job, const Stream& stream) {
  check_stream(job.problem, stream);
  job.problem.device.is_cuda() ? cuda::submit(job, stream) : cpu::submit(job, stream);
}

}  // namespace transduct::detail
