// What every C entry point shares: handles, and exceptions turned into statuses.
#pragma once

#include <exception>
#include <new>

#include "runtime/errors/fail.hpp"
#include "transduct/c/runtime.h"
#include "transduct/stream.hpp"

struct transduct_stream_s {
  transduct::Stream stream;
};

struct transduct_event_s {
  transduct::Event event;
};

namespace transduct::detail {

/// Keeps `message` for transduct_last_error and returns the status of `code`.
transduct_status report(ErrorCode code, const char* message) noexcept;

/// Runs `call`, and turns what it throws into a status.
template <class Call>
transduct_status guarded(const Call& call) noexcept {
  try {
    call();
    return TRANSDUCT_OK;
  } catch (const Error& error) {
    return report(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    return report(ErrorCode::out_of_memory, "out of host memory");
  } catch (const std::exception& error) {
    return report(ErrorCode::runtime, error.what());
  } catch (...) {
    return report(ErrorCode::runtime, "a callback threw an exception of an unknown type");
  }
}

/// `*pointer`, or an error that names the argument.
template <class T>
T& present(T* pointer, const char* name) {
  require(pointer != nullptr, name, " is null");
  return *pointer;
}

inline Stream from_c(transduct_stream stream) { return stream ? stream->stream : Stream(); }

inline Device from_c(transduct_device device) {
  return {static_cast<DeviceType>(device.type), device.index};
}

}  // namespace transduct::detail
