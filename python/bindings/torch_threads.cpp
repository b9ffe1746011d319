#include "torch_threads.hpp"

#include <dlfcn.h>

#include "runtime/os/fork.hpp"
#include "runtime/thread_pool.hpp"

namespace transduct::python {
namespace {

using Range = void (*)(std::int64_t begin, std::int64_t end, void* context);
using TorchParallelFor = int (*)(std::int64_t begin, std::int64_t end, std::int64_t grain, Range,
                                 void* context);

const unsigned generation_at_import = detail::os::fork_generation();

void run_on_torch_threads(void* torch_parallel_for, int count, void (*body)(void*),
                          void* argument) {
  auto range = [&](std::int64_t begin, std::int64_t end) {
    for (; begin < end; ++begin) body(argument);
  };
  // The status is ignored: the call fails only if `body` throws, and our tasks never do.
  reinterpret_cast<TorchParallelFor>(torch_parallel_for)(
      0, count, 1,
      [](std::int64_t begin, std::int64_t end, void* self) {
        (*static_cast<decltype(range)*>(self))(begin, end);
      },
      &range);
}

}  // namespace

detail::Team torch_team(int size) {
  static void* const lent = [] {
    void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    return library ? dlsym(library, "torch_parallel_for") : nullptr;
  }();
  if (lent == nullptr || detail::os::fork_generation() != generation_at_import) {
    return {detail::host::run_on_own_threads, nullptr, size};
  }
  return {run_on_torch_threads, lent, size};
}

}  // namespace transduct::python
