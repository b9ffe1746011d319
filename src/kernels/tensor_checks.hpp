// Checks of one tensor's layout or address. Each error names the argument.
#pragma once

#include <string>

#include "lattice/problem.hpp"
#include "transduct/layout.hpp"

namespace transduct::detail {

/// "[2, 3, 4]"
std::string describe(const std::vector<int64_t>& shape);

/// The strides, row-major if none are given, and 0 along axes that never step.
/// Throws for a negative extent, or offsets that overflow.
std::vector<int64_t> checked_strides(const Layout& layout, const char* name);

Span span_of(const Layout& layout, const std::vector<int64_t>& strides);

/// Whether two elements may share an address.
bool overlaps_itself(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides);

/// Throws if an extent is past `max_extent`.
int32_t limited(int64_t extent, const char* name, const char* what);

void check_float(const Layout& layout, const char* name);

/// Checks integers of shape [B], [B, labels] or [B, labels, 2].
Integers check_integer_layout(const Layout& layout, const char* name, std::size_t rank,
                              int64_t batch, Device logits_device);

/// Throws if `address` is misaligned, or null for a tensor that is not empty.
void check_address(const void* address, const char* name, bool empty, std::size_t alignment);

}  // namespace transduct::detail
