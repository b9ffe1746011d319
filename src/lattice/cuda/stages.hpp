// The launches of one run, in order. Each is queued on `stream`, whose device is current.
#pragma once

#include "lattice/job.hpp"
#include "runtime/cuda/device.hpp"

namespace transduct::detail::cuda {

/// Checks the integers if asked to, which may wait, and fills the workspace from them.
void prepare(const Job& job, cudaStream_t stream);
/// The scores and the lattices. Writes the loss.
void sum_paths(const Job& job, cudaStream_t stream);

/// Fills the workspace's utterances, labels and windows, and leaves the first fault in its header.
void launch_prepare(const Job& job, cudaStream_t stream);
/// The scores leave out the cells that count as padding, so all start with no arcs.
void launch_remove_arcs(const Job& job, cudaStream_t stream);
void launch_scores(const Job& job, cudaStream_t stream);
void launch_lattice(const Job& job, cudaStream_t stream);
void launch_jumps(const Job& job, cudaStream_t stream);
void launch_export(const Job& job, cudaStream_t stream);
void launch_gradient(const Job& job, cudaStream_t stream);

/// Waits for the stream, and returns a value from the device.
template <class T>
T read_back(const T* address, cudaStream_t stream) {
  T value{};
  check(cudaMemcpyAsync(&value, address, sizeof value, cudaMemcpyDeviceToHost, stream),
        "cudaMemcpyAsync");
  check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
  return value;
}

}  // namespace transduct::detail::cuda
