// runtime/observation.hpp, for the CUDA back end.
#pragma once

#include <nvtx3/nvToolsExt.h>

#include "runtime/cuda/device.hpp"
#include "runtime/observation.hpp"

namespace transduct::detail::cuda {

/// Runs `work()` as a stage, which NVIDIA's profilers also show as an NVTX range.
template <class Work>
void in_range(const char* name, const Work& work) {
  struct Range {
    explicit Range(const char* name) { nvtxRangePushA(name); }
    ~Range() { nvtxRangePop(); }
  } const range(name);
  in_stage(name, work);
}

/// Goes before a call that waits for the stream, and throws if this thread's call is cancelled
/// while the stream is busy.
inline void watch_stream(cudaStream_t stream) {
  watch_until([&] { return cudaStreamQuery(stream) != cudaErrorNotReady; });
  stop_if_cancelled();
}

/// Waits for the stream, unless this thread's call is cancelled first.
inline void synchronize(cudaStream_t stream) {
  watch_stream(stream);
  check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
}

}  // namespace transduct::detail::cuda
