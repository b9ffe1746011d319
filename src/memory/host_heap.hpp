// malloc, calloc, realloc and free over the default host allocator, for NumPy. They return null
// where there is no memory, and never wait: the caller may hold a lock that queued work needs.
#pragma once

#include <cstddef>

namespace transduct::detail::host_heap {

void* allocate(std::size_t bytes) noexcept;
/// Large allocations get their zeros from the system, as they are touched.
void* allocate_zeroed(std::size_t bytes) noexcept;
/// Leaves room for further growth, and moves whole pages instead of copying them.
void* resize(void* data, std::size_t bytes) noexcept;
void release(void* data) noexcept;

}  // namespace transduct::detail::host_heap
