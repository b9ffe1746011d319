// CUDA streams and events.
#include "runtime/backend.hpp"
#include "runtime/cuda/device.hpp"
#include "runtime/errors/fail.hpp"
#include "runtime/os/polling.hpp"

namespace transduct::detail::cuda {
namespace {

class CudaMarker final : public Marker {
 public:
  /// An event of the current device, not yet recorded.
  CudaMarker() {
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  }
  ~CudaMarker() override {
    if (cudaEventDestroy(event_) != cudaSuccess) cudaGetLastError();  // The driver has shut down.
  }

  cudaEvent_t event() const { return event_; }

  bool done() const override {
    const cudaError_t status = cudaEventQuery(event_);
    if (status == cudaErrorNotReady) return false;
    check(status, "cudaEventQuery");
    return true;
  }

  void synchronize() const override {
    // Nothing interrupts CUDA's own waits, so a caller who can be interrupted polls first.
    if (os::interruption_check != nullptr) os::poll_until([&] { return done(); });
    check(cudaEventSynchronize(event_), "cudaEventSynchronize");
  }

 private:
  cudaEvent_t event_ = nullptr;
};

class CudaQueue final : public Queue {
 public:
  CudaQueue(cudaStream_t stream, int index) : stream_(stream), index_(index), owned_(false) {}

  explicit CudaQueue(int index) : index_(index), owned_(true) {
    const DeviceGuard guard(index);
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  }

  ~CudaQueue() override {
    if (owned_ && cudaStreamDestroy(stream_) != cudaSuccess) cudaGetLastError();
  }

  Device device() const override { return Device::cuda(index_); }
  void* cuda_handle() const override { return stream_; }

  void launch(std::function<void()> work) override {
    struct Call {
      std::function<void()> work;
      std::shared_ptr<FirstFailure> failure;
    };
    const DeviceGuard guard(index_);
    // The call frees itself when it has run, so a graph could not replay it.
    require(!is_capturing(stream_), "launch: a host function can't be captured in a CUDA graph");
    auto call = std::make_unique<Call>(Call{std::move(work), failure_});
    const auto run = [](void* pointer) {
      const std::unique_ptr<Call> queued(static_cast<Call*>(pointer));
      queued->failure->run(queued->work);
    };
    check(cudaLaunchHostFunc(stream_, run, call.get()), "cudaLaunchHostFunc");
    [[maybe_unused]] const Call* owned_by_the_stream = call.release();
  }

  std::shared_ptr<Marker> record() override {
    const DeviceGuard guard(index_);
    auto marker = std::make_shared<CudaMarker>();
    check(cudaEventRecord(marker->event(), stream_), "cudaEventRecord");
    return marker;
  }

  void wait(const std::shared_ptr<Marker>& marker) override {
    if (const auto* on_device = dynamic_cast<const CudaMarker*>(marker.get())) {
      const DeviceGuard guard(index_);
      check(cudaStreamWaitEvent(stream_, on_device->event(), 0), "cudaStreamWaitEvent");
    } else {
      // The caller waits. A host function that waited instead would hold CUDA's one callback
      // thread, and deadlock if the host stream in turn waits for the device.
      marker->synchronize();
    }
  }

  void synchronize() override {
    // The wait for an event can be interrupted, and leaves the next one little to wait for.
    if (os::interruption_check != nullptr && untracked() == nullptr) record()->synchronize();
    const DeviceGuard guard(index_);
    check(cudaStreamSynchronize(stream_), "cudaStreamSynchronize");
    failure_->rethrow();
  }

  bool idle() const override {
    const DeviceGuard guard(index_);
    const cudaError_t status = cudaStreamQuery(stream_);
    if (status == cudaErrorNotReady) return false;
    check(status, "cudaStreamQuery");
    return true;
  }

  // Not the handle, which CUDA may give to a new stream while the old one's work still runs.
  std::optional<std::uint64_t> identity() const override {
    const DeviceGuard guard(index_);
    unsigned long long id = 0;
    check(cudaStreamGetId(stream_, &id), "cudaStreamGetId");
    return id;
  }

  const char* untracked() const override {
    if (stream_ == cudaStreamPerThread) return "is cudaStreamPerThread, which varies by thread";
    const DeviceGuard guard(index_);
    return is_capturing(stream_) ? "is being captured into a CUDA graph" : nullptr;
  }

 private:
  cudaStream_t stream_ = nullptr;
  int index_;
  bool owned_;
  std::shared_ptr<FirstFailure> failure_ = std::make_shared<FirstFailure>();
};

}  // namespace

std::shared_ptr<Queue> make_queue(int index) { return std::make_shared<CudaQueue>(index); }

std::shared_ptr<Queue> wrap_queue(void* handle, int index) {
  return std::make_shared<CudaQueue>(static_cast<cudaStream_t>(handle), index);
}

}  // namespace transduct::detail::cuda
