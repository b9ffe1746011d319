// The lattice's steps on CUDA, as in cpu/stages.hpp. Each is queued on `stream`, whose device is
// current.
#pragma once

#include "lattice/job.hpp"
#include "runtime/cuda/observation.hpp"

namespace transduct::detail::cuda {

/// Checks the integers if asked to, which may wait, and fills the workspace from them.
void prepare(const Job& job, cudaStream_t stream);
void remove_arcs(const Job& job, cudaStream_t stream);
void sum_paths(const Job& job, cudaStream_t stream);
void write_outputs(const Job& job, const LatticeOutputs& outputs, cudaStream_t stream);

/// Fills the workspace's utterances, labels and windows, and leaves the first fault in its header.
void launch_prepare(const Job& job, cudaStream_t stream);
/// The two methods of `sum_paths`.
void launch_two_arcs(const Job& job, cudaStream_t stream);
void launch_any_arcs(const Job& job, cudaStream_t stream);

/// Waits for the stream, and copies `count` values from the device.
template <class T>
void read_back(T* target, const T* source, int64_t count, cudaStream_t stream) {
  watch_stream(stream);
  check(cudaMemcpyAsync(target, source, count * sizeof(T), cudaMemcpyDeviceToHost, stream),
        "cudaMemcpyAsync");
  check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
}

template <class T>
T read_back(const T* source, cudaStream_t stream) {
  T value{};
  read_back(&value, source, 1, stream);
  return value;
}

}  // namespace transduct::detail::cuda
