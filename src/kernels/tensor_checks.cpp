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
  constexpr double addressable = 0x1p56;
  double elements = 1, reach = 0;  // Doubles, which can't overflow before they are checked.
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
    (reach < 0 ? span.begin : span.end) += reach;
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

Integers check_integer_layout(const Layout& layout, const char* name, std::size_t rank,
                              int64_t batch, Device logits_device) {
  constexpr auto code = ErrorCode::invalid_argument;
  if (layout.dtype != DType::int32 && layout.dtype != DType::int64) {
    fail(ErrorCode::invalid_dtype, name, " has dtype ", name_of(layout.dtype),
         ", but must be int32 or int64");
  }
  if (layout.shape.size() != rank || layout.shape[0] != batch ||
      (rank == 3 && layout.shape[2] != 2)) {
    fail(code, name, " has shape ", describe(layout.shape), ", but must be [", batch,
         rank == 1 ? "]" : (rank == 2 ? ", labels]" : ", labels, 2]"), " for a batch of ", batch);
  }
  if (layout.device != Device::cpu() && layout.device != logits_device) {
    fail(code, name, " is on ", to_string(layout.device), ", but must be on the host or with the ",
         "other inputs, on ", to_string(logits_device));
  }
  const auto strides = checked_strides(layout, name);
  return {nullptr, strides[0], rank > 1 ? strides[1] : 0, layout.dtype == DType::int64,
          !layout.device.is_cuda()};
}

void check_address(const void* address, const char* name, bool empty, std::size_t alignment) {
  if (empty) return;
  require(address != nullptr, name, " is null");
  require(reinterpret_cast<std::uintptr_t>(address) % alignment == 0, name, " is not aligned to ",
          alignment, " bytes");
}

}  // namespace transduct::detail
