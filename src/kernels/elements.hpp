// The element types of float tensors.
#pragma once

#include <limits>
#include <type_traits>

#include "runtime/arithmetic.hpp"
#include "transduct/dtype.hpp"

namespace transduct::detail {

inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

/// The *real* type of an element: the one that it is computed in.
template <class Element>
using RealOf = std::conditional_t<std::is_same_v<Element, double>, double, float>;

/// Calls `visit(Element{})` with the element type of a float dtype.
template <class Visit>
void visit_element(DType dtype, const Visit& visit) {
  if (dtype == DType::float32) return visit(float{});
  if (dtype == DType::float16) return visit(Float16{});
  if (dtype == DType::bfloat16) return visit(BFloat16{});
  visit(double{});
}

/// Calls `visit(In{}, Out{})` for an input and for an output that has its dtype or float32.
template <class Visit>
void visit_elements(DType input, DType output, const Visit& visit) {
  visit_element(input, [&](auto in) {
    if (output == input) return visit(in, in);
    visit(in, float{});
  });
}

}  // namespace transduct::detail
