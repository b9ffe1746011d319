#include "kernels/tensor_checks.hpp"

#include <algorithm>
#include <cmath>

#include "runtime/errors/fail.hpp"

namespace transduct::detail {
namespace {

bool is_empty(const std::vector<int64_t>& shape) {
  return std::find(shape.begin(), shape.end(), 0) != shape.end();
}

}  // namespace

std::string describe(const std::vector<int64_t>& shape) {
  std::string text = "[";
  for (const int64_t extent : shape) {
    text.append(text.size() > 1 ? ", " : "").append(std::to_string(extent));
  }
  return text + "]";
}

std::vector<int64_t> checked_strides(const Layout& layout, const char* name) {
  const auto& shape = layout.shape;
  require(layout.strides.empty() || layout.strides.size() == shape.size(), name, " has ",
          shape.size(), " axes but ", layout.strides.size(), " strides");
  std::vector<int64_t> strides(shape.size());
  constexpr double addressable = 0x1p56;  // Elements. Their offsets in bytes still fit an int64.
  double elements = 1, reach = 0;         // Doubles, which can't overflow before they are checked.
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    require(shape[axis] >= 0, name, " has the negative extent ", shape[axis]);
    if (shape[axis] > 1 && !is_empty(shape)) {
      strides[axis] =
          layout.strides.empty() ? static_cast<int64_t>(elements) : layout.strides[axis];
    }
    reach += std::abs(static_cast<double>(strides[axis])) * static_cast<double>(shape[axis]);
    elements *= static_cast<double>(shape[axis]);
    require(elements <= addressable && reach <= addressable, name, " is too large to address");
  }
  return strides;
}

Span span_of(const Layout& layout, const std::vector<int64_t>& strides) {
  if (is_empty(layout.shape)) return {0, 0};
  const auto size = static_cast<int64_t>(size_of(layout.dtype));
  Span span{0, size};
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    const int64_t reach = (layout.shape[axis] - 1) * strides[axis] * size;
    span.begin += std::min<int64_t>(reach, 0);
    span.end += std::max<int64_t>(reach, 0);
  }
  return span;
}

bool overlaps_itself(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides) {
  if (is_empty(shape)) return false;
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1) axes.emplace_back(std::abs(strides[axis]), shape[axis]);
  }
  std::sort(axes.begin(), axes.end());
  int64_t reach = 0;
  for (const auto& [stride, extent] : axes) {
    if (stride <= reach) return true;
    reach += stride * (extent - 1);
  }
  return false;
}

int32_t limited(int64_t extent, const char* name, const char* what) {
  require(extent <= max_extent, name, " has ", extent, " ", what, "; the limit is ", max_extent);
  return static_cast<int32_t>(extent);
}

void check_float(const Layout& layout, const char* name) {
  const DType dtype = layout.dtype;
  if (dtype != DType::float32 && dtype != DType::float16 && dtype != DType::bfloat16 &&
      dtype != DType::float64) {
    fail(ErrorCode::invalid_dtype, name, " has dtype ", name_of(dtype),
         ", but must be float32, float16, bfloat16 or float64");
  }
}

void check_address(const void* address, const char* name, bool empty, std::size_t alignment) {
  if (empty) return;
  require(address != nullptr, name, " is null");
  require(reinterpret_cast<std::uintptr_t>(address) % alignment == 0, name, " is not aligned to ",
          alignment, " bytes");
}

void check_memory(const void* address, const char* name, std::size_t size, std::size_t needed) {
  constexpr std::size_t alignment = 16;  // The widest load of any kernel that needs it aligned.
  check_address(address, name, false, alignment);
  require(size >= needed, name, "_size is ", size, ", but the plan needs ", needed);
}

}  // namespace transduct::detail
