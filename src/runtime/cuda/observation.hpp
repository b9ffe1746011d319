// runtime/observation.hpp, for the CUDA back end.
#pragma once

#include <nvtx3/nvToolsExt.h>

#include "runtime/cuda/device.hpp"
#include "runtime/observation.hpp"

namespace transduct::detail::cuda {

/// A `Stage` that NVIDIA's profilers also show, as an NVTX range.
class ProfiledStage {
 public:
  explicit ProfiledStage(const char* name) : stage_(name) { nvtxRangePushA(name); }
  ~ProfiledStage() { nvtxRangePop(); }

 private:
  Stage stage_;
};

/// Runs `work()` as such a stage.
template <class Work>
void in_range(const char* name, const Work& work) {
  const ProfiledStage range(name);
  work();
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
