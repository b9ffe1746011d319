// Each part compiles its CPU kernels once for each instruction set, in a namespace named after the
// set. These macros declare a function in all of those builds, and call the right one.
#pragma once

#include "runtime/instruction_set.hpp"

#define TRANSDUCT_DECLARE_BUILDS(declaration) \
  namespace baseline {                        \
  declaration;                                \
  }                                           \
  namespace avx2 {                            \
  declaration;                                \
  }                                           \
  namespace avx512 {                          \
  declaration;                                \
  }                                           \
  namespace neon {                            \
  declaration;                                \
  }

/// The result of `function()` in the namespace of the chosen instruction set.
#if defined(TRANSDUCT_BASELINE_ONLY)
#define TRANSDUCT_CHOSEN_BUILD(function) baseline::function()
#elif defined(__x86_64__)
#define TRANSDUCT_CHOSEN_BUILD(function)                                   \
  (chosen_instruction_set() == InstructionSet::avx512 ? avx512::function() \
   : chosen_instruction_set() == InstructionSet::avx2 ? avx2::function()   \
                                                      : baseline::function())
#else
#define TRANSDUCT_CHOSEN_BUILD(function) \
  (chosen_instruction_set() == InstructionSet::neon ? neon::function() : baseline::function())
#endif
