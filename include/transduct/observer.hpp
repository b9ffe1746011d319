#pragma once

namespace transduct {

/// Lets a caller cancel a long call, and follow its stages. Either function may be null, and
/// neither may throw. `context` must stay alive until the stream has done the work.
struct Observer {
  /// Is asked at the start, and then about every 10 ms by each of the call's threads, perhaps at
  /// once. If it returns true, the call soon fails with `ErrorCode::cancelled`. Its outputs then
  /// hold nothing of use, but plans, streams and threads all stay usable. Work that is already
  /// queued on a GPU still runs.
  bool (*cancelled)(void* context) = nullptr;
  /// Is given the name of each stage as it begins, and null as it ends, on the thread that runs the
  /// call. On CUDA a stage is the queueing of its kernels.
  void (*stage)(void* context, const char* name) = nullptr;
  void* context = nullptr;
};

}  // namespace transduct
