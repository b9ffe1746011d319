// Checks of one tensor's layout or address. Each error names the argument.
#pragma once

#include <string>

#include "kernels/tensors.hpp"
#include "transduct/layout.hpp"

namespace transduct::detail {

/// "[2, 3, 4]"
std::string describe(const std::vector<int64_t>& shape);

/// The strides, row-major if none are given, and 0 along axes that never step.
/// Throws for a negative extent, or offsets that overflow.
std::vector<int64_t> checked_strides(const Layout& layout, const char* name);

/// The bytes that a tensor with `checked_strides` reaches.
Span span_of(const Layout& layout, const std::vector<int64_t>& strides);

/// Whether two elements may share an address.
bool overlaps_itself(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides);

/// Throws if an extent is past `max_extent`.
int32_t limited(int64_t extent, const char* name, const char* what);

/// Throws unless the dtype is one of the four float types.
void check_float(const Layout& layout, const char* name);

/// Throws if `address` is misaligned, or null for a tensor that is not empty.
void check_address(const void* address, const char* name, bool empty, std::size_t alignment);

/// Throws unless the caller's workspace or scratch is aligned and has the `needed` bytes.
void check_memory(const void* address, const char* name, std::size_t size, std::size_t needed);

}  // namespace transduct::detail
