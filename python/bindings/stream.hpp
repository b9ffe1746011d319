#pragma once

#include "module.hpp"
#include "transduct/stream.hpp"

namespace transduct::python {

/// `_core.Stream`. Queued Python functions need the GIL, so its destructor releases the GIL and
/// waits for them. A copy of `stream` that lives longer then has none to wait for.
struct PythonStream {
  nb::object owner;  ///< The owner of a wrapped CUDA handle. It must outlive `stream`.
  Stream stream;

  explicit PythonStream(Stream stream, nb::object owner = {})
      : owner(std::move(owner)), stream(std::move(stream)) {}
  PythonStream(PythonStream&&) = default;
  ~PythonStream();
};

/// Whether Ctrl-C has ended the wait at exit. The queued Python functions will then never finish.
bool queued_calls_are_abandoned();

/// The stream of an argument that may be None.
inline Stream stream_of(const PythonStream* argument) {
  return argument != nullptr ? argument->stream : Stream();
}

/// The device of a name that Python has parsed. A negative index is the current CUDA device.
Device device_of(bool cuda, int index);

}  // namespace transduct::python
