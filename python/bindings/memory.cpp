// Binds the allocator and its blocks. An allocator may wait for queued work that needs the GIL, so
// every call into it releases the GIL first.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <thread>
#include <vector>

#include "interruption.hpp"
#include "memory/policy.hpp"
#include "memory/registry.hpp"
#include "module.hpp"
#include "runtime/backend.hpp"
#include "runtime/errors/fail.hpp"
#include "stream.hpp"
#include "transduct/buffer.hpp"

namespace transduct::python {
namespace {

using namespace nb::literals;

template <class Call>
auto without_gil(const Call& call) {
  const Interruptible interruptible;
  return call();
}

/// A Python function that any thread may call or drop without holding the GIL.
class Callback {
 public:
  explicit Callback(nb::object function)
      : function_(new nb::object(std::move(function)), [](const nb::object* owned) {
          const GilHeld held;
          delete owned;
        }) {}

  /// Calls the function, and returns its integer result as an address, or null for None.
  template <class... Arguments>
  void* call(Arguments... arguments) const {
    const detail::os::InterruptionScope for_the_functions_calls(nullptr);
    const GilHeld held;
    const nb::object result = (*function_)(arguments...);
    return result.is_none() ? nullptr : reinterpret_cast<void*>(nb::cast<std::uintptr_t>(result));
  }

  /// As `call`, where no caller could catch an exception: Python prints it as unraisable.
  template <class... Arguments>
  void notify(Arguments... arguments) const {
    const GilHeld held;
    const nb::error_scope pending_exception;
    try {
      call(arguments...);
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(*function_);
    }
  }

 private:
  std::shared_ptr<const nb::object> function_;
};

Stream stream_in(nb::handle stream) {
  return stream.is_none() ? Stream() : nb::cast<const PythonStream&>(stream).stream;
}

/// `_core.Block`. It keeps alive its allocator and each stream that holds a reference to the block.
/// Its destructor releases the references that remain.
struct PythonBlock {
  std::shared_ptr<Allocator> allocator;
  Block block;
  std::vector<nb::object> holders;  // A `_core.Stream` or None for each reference.

  PythonBlock(std::shared_ptr<Allocator> allocator, const Block& block, nb::handle stream)
      : allocator(std::move(allocator)), block(block), holders{nb::borrow(stream)} {}
  PythonBlock(PythonBlock&&) = default;
  ~PythonBlock() {  // NOLINT(bugprone-exception-escape): the references are our own.
    while (!holders.empty()) release(nb::object(holders.back()));
  }

  void share(nb::handle stream) {
    without_gil([&, native = stream_in(stream)] { allocator->share(block, native); });
    holders.push_back(nb::borrow(stream));
  }

  void release(nb::handle stream) {
    without_gil([&, native = stream_in(stream)] { allocator->release(block, native); });
    const auto holder = find(stream);
    if (holder == holders.end()) return;
    const nb::object last = std::move(*holder);  // Destroyed last: that may release the GIL.
    holders.erase(holder);
  }

  void detach(nb::handle stream) {
    without_gil([&, native = stream_in(stream)] { allocator->detach(block, native); });
    if (stream.is_none()) return;
    std::vector<nb::object> last;
    for (auto holder = find(stream); holder != holders.end(); holder = find(stream)) {
      last.push_back(std::exchange(*holder, nb::none()));
    }
  }

  std::vector<nb::object>::iterator find(nb::handle stream) {
    return std::ranges::find(holders, stream_in(stream).id(),
                             [](nb::handle holder) { return stream_in(holder).id(); });
  }
};

nb::ndarray<nb::array_api, std::uint8_t> view(nb::pointer_and_handle<PythonBlock> self) {
  const PythonBlock& block = *self.p;
  // A function on a stream may use a block whose release was queued after that function.
  detail::require(!block.holders.empty() || detail::host::on_worker_thread(),
                  "__dlpack__: the block is released already");
  const Device device = block.allocator->device();
  const int type = device.is_cuda() ? nb::device::cuda::value : nb::device::cpu::value;
  return {block.block.ptr, {block.block.nbytes}, self.h, {}, nb::dtype<std::uint8_t>(), type,
          device.index};
}

/// `_core.Allocator`.
struct PythonAllocator {
  std::shared_ptr<Allocator> allocator;
};

/// Deletes an allocator once the work that uses its memory has finished. If Ctrl-C ends the wait
/// for that work, a detached thread waits instead.
void destroy(Allocator* allocator) {
  if (queued_calls_are_abandoned()) return;
  const nb::error_scope pending_exception;
  try {
    const Interruptible interruptible;
    if (!detail::host::on_worker_thread()) detail::Policy::of(*allocator).wait_for_streams();
    delete allocator;
  } catch (const Interrupted& interrupted) {
    std::thread([allocator] { delete allocator; }).detach();
    raise_later(interrupted);
  }
}

PythonAllocator create(bool cuda, int index, std::size_t limit, nb::handle upstream_allocate,
                       nb::handle upstream_release) {
  AllocatorOptions options{limit};
  if (!upstream_allocate.is_none()) {
    options.upstream = {
        [f = Callback(nb::borrow(upstream_allocate))](std::size_t bytes) { return f.call(bytes); },
        [f = Callback(nb::borrow(upstream_release))](void* ptr, std::size_t) {
          f.notify(reinterpret_cast<std::uintptr_t>(ptr));
        }};
    options.upstream.is_thread_safe = true;  // Under the GIL.
  }
  return {{without_gil([&] { return new Allocator(device_of(cuda, index), std::move(options)); }),
           destroy}};
}

/// Uninitialised bytes of the default allocator, freed with the last array that uses them.
nb::object host_bytes(std::size_t count) {
  auto buffer = without_gil([&] {
    return std::make_unique<Buffer>(default_allocator(), std::max<std::size_t>(count, 1));
  });
  const nb::capsule owner(buffer.get(),
                          [](void* owned) noexcept { delete static_cast<Buffer*>(owned); });
  // By the buffer protocol: what comes through DLPack is read-only before NumPy 2.2.5.
  const nb::ndarray<nb::memview, std::uint8_t> bytes(buffer.release()->data(), {count}, owner);
  return nb::module_::import_("numpy").attr("asarray")(bytes);
}

void bind_allocator(nb::module_& module) {
  using Self = const PythonAllocator&;
  using WithoutGil = nb::call_guard<Interruptible>;
  nb::class_<PythonAllocator>(module, "Allocator")
      .def_static("create", create, "cuda"_a, "index"_a, "limit"_a, "allocate"_a.none(),
                  "release"_a.none())
      .def_static(
          "default",
          [](bool cuda, int index) {
            return PythonAllocator{{&default_allocator(device_of(cuda, index)), [](Allocator*) {}}};
          },
          WithoutGil())
      .def("device", [](Self self) { return to_string(self.allocator->device()); })
      .def(
          "allocate",
          [](Self self, std::size_t bytes, nb::handle stream) {
            const Stream native = stream_in(stream);
            const Block block =
                without_gil([&] { return self.allocator->allocate(bytes, native); });
            return PythonBlock(self.allocator, block, stream);
          },
          "nbytes"_a, "stream"_a.none())
      .def("allocate_direct",
           [](Self self, std::size_t bytes) {
             const Block block =
                 without_gil([&] { return self.allocator->allocate_direct(bytes); });
             return PythonBlock(self.allocator, block, nb::none());
           })
      .def(
          "adopt",
          [](Self self, std::uintptr_t ptr, std::size_t bytes, nb::object deleter,
             nb::handle stream) {
            const auto run = [f = Callback(std::move(deleter))] { f.notify(); };
            const Block block = without_gil([&, native = stream_in(stream)] {
              return self.allocator->adopt(reinterpret_cast<void*>(ptr), bytes, run, native);
            });
            return PythonBlock(self.allocator, block, stream);
          },
          "ptr"_a, "nbytes"_a, "deleter"_a, "stream"_a.none())
      .def(
          "trim", [](Self self) { self.allocator->trim(); }, WithoutGil())
      .def("stats",
           [](Self self) {
             const AllocatorStats s = without_gil([&] { return self.allocator->stats(); });
             return nb::make_tuple(s.allocated, s.reserved, s.peak_allocated, s.peak_reserved,
                                   s.pending, s.adopted, s.moved, s.allocations, s.birth_recycles,
                                   s.borrow_recycles, s.local_recycles, s.homecomings, s.waits,
                                   s.failures);
           })
      .def("stream_stats",
           [](Self self) {
             nb::list all;
             for (const StreamStats& s :
                  without_gil([&] { return self.allocator->stream_stats(); })) {
               all.append(nb::make_tuple(s.stream, s.allocated, s.peak_allocated, s.cached,
                                         s.borrowed, s.allocations, s.birth_recycles,
                                         s.borrow_recycles, s.local_recycles));
             }
             return all;
           })
      .def(
          "start_recording",
          [](Self self, std::size_t count) { self.allocator->start_recording(count); },
          WithoutGil())
      .def(
          "stop_recording", [](Self self) { self.allocator->stop_recording(); }, WithoutGil())
      .def("records",
           [](Self self) {
             nb::list all;
             for (const AllocatorRecord& r :
                  without_gil([&] { return self.allocator->records(); })) {
               all.append(nb::make_tuple(static_cast<int>(r.action), r.stream, r.address, r.nbytes,
                                         r.time_us));
             }
             return all;
           })
      .def("snapshot", [](Self self) {
        const std::string contents = without_gil([&] { return self.allocator->snapshot(); });
        return nb::bytes(contents.data(), contents.size());
      });
}

}  // namespace

void bind_memory(nb::module_& module) {
  nb::class_<PythonBlock>(module, "Block")
      .def("ptr",
           [](const PythonBlock& self) { return reinterpret_cast<std::uintptr_t>(self.block.ptr); })
      .def("nbytes", [](const PythonBlock& self) { return self.block.nbytes; })
      .def("device", [](const PythonBlock& self) { return to_string(self.allocator->device()); })
      .def("holders",
           [](const PythonBlock& self) {
             const std::vector<nb::object> holders = self.holders;
             nb::list all;
             for (const nb::object& holder : holders) all.append(holder);
             return all;
           })
      .def("view", view)
      .def("share", &PythonBlock::share, "stream"_a.none())
      .def("release", &PythonBlock::release, "stream"_a.none())
      .def("detach", &PythonBlock::detach, "stream"_a.none());
  bind_allocator(module);

  module.def(
      "extent",
      [](const nb::ndarray<nb::any_contig>& array) {
        const int type = array.device_type();
        const std::string device =
            type == nb::device::cuda::value ? to_string(Device::cuda(array.device_id()))
            : type == nb::device::cpu::value || type == nb::device::cuda_host::value
                ? "cpu"
                : "another kind of device";
        return nb::make_tuple(reinterpret_cast<std::uintptr_t>(array.data()), array.nbytes(),
                              device);
      },
      "array"_a.noconvert());
  module.def("host_bytes", host_bytes);
  module.def("trim", detail::trim_default_allocators, nb::call_guard<GilReleased>());
}

}  // namespace transduct::python
