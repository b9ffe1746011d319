// malloc, calloc, realloc and free over the default host allocator, for NumPy. They return null
// where there is no memory, and never wait: the caller may hold a lock that queued work needs.
#pragma once

#include <cstddef>

namespace transduct::detail::host_heap {

void* allocate(std::size_t bytes) noexcept;
/// A large allocation gets its zeros from the system as it is touched, unless writing is quicker.
void* allocate_zeroed(std::size_t bytes) noexcept;
/// Leaves room for further growth, and moves whole pages of a large array instead of copying them.
/// If it returns null, `data` is still valid.
void* resize(void* data, std::size_t bytes) noexcept;
void release(void* data) noexcept;

}  // namespace transduct::detail::host_heap
