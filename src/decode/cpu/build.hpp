// The decoder's kernels, for the instruction set that TRANSDUCT_ISA names.
#pragma once

#include "decode/cpu/elementwise.hpp"
#include "decode/cpu/thin_product.hpp"
#include "kernels/cpu/packing.hpp"

namespace transduct::detail::cpu::TRANSDUCT_ISA {

const DecodeKernels& decode_kernels() {  // NOLINT(misc-definitions-in-headers)
  static constexpr DecodeKernels table{.strip_width = strip_width<float>,
                                       .multiply = multiply_thin,
                                       .read_row = copy_row<float>,
                                       .log_total = log_total,
                                       .activate_sum = activate_sum,
                                       .lstm_cell = lstm_cell,
                                       .lstm_output = lstm_output};
  return table;
}

}  // namespace transduct::detail::cpu::TRANSDUCT_ISA
