#include <cstdio>

#include "c_api/boundary.hpp"
#include "transduct/threads.hpp"
#include "transduct/version.hpp"

using namespace transduct;
using namespace transduct::detail;

namespace {
/// The buffer is fixed, so that reporting out-of-memory can't fail. Longer messages are cut.
constexpr std::size_t last_error_bytes = 1024;
thread_local char last_error[last_error_bytes];
}  // namespace

transduct_status detail::report(ErrorCode code, const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return static_cast<transduct_status>(code);
}

const char* transduct_last_error() { return last_error; }

const char* transduct_version() { return version(); }

transduct_status transduct_stream_create(transduct_device device, transduct_stream* stream) {
  return guarded([&] {
    auto& result = present(stream, "stream");
    result = new transduct_stream_s{Stream(from_c(device))};
  });
}

transduct_status transduct_stream_wrap_cuda(void* handle, int32_t device_index,
                                            transduct_stream* stream) {
  return guarded([&] {
    auto& result = present(stream, "stream");
    result = new transduct_stream_s{Stream::wrap_cuda(handle, device_index)};
  });
}

void* transduct_stream_cuda_handle(transduct_stream stream) { return from_c(stream).cuda_handle(); }

void transduct_stream_destroy(transduct_stream stream) { delete stream; }

transduct_status transduct_stream_launch(transduct_stream stream, void (*function)(void*),
                                         void* argument) {
  return guarded([&] {
    require(function != nullptr, "function is null");
    from_c(stream).launch([=] { function(argument); });
  });
}

transduct_status transduct_stream_record(transduct_stream stream, transduct_event* event) {
  return guarded([&] {
    auto& result = present(event, "event");
    result = new transduct_event_s{from_c(stream).record()};
  });
}

transduct_status transduct_stream_wait(transduct_stream stream, transduct_event event) {
  return guarded([&] { from_c(stream).wait(present(event, "event").event); });
}

transduct_status transduct_stream_synchronize(transduct_stream stream) {
  return guarded([&] { from_c(stream).synchronize(); });
}

transduct_status transduct_event_synchronize(transduct_event event) {
  return guarded([&] { present(event, "event").event.synchronize(); });
}

void transduct_event_destroy(transduct_event event) { delete event; }

transduct_status transduct_set_num_threads(int32_t count) {
  return guarded([&] { set_num_threads(count); });
}

void transduct_set_parallel_for(transduct_parallel_for parallel_for, void* context) {
  set_parallel_for(parallel_for, context);
}
