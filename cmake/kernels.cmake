# How the kernels of the lattice, the loss and the fused joiner are built.
set(TRANSDUCT_INSTRUCTION_SETS baseline)
if(TRANSDUCT_SANITIZE STREQUAL "thread")  # The others share their threading, and are slow to build.
  add_compile_definitions(TRANSDUCT_BASELINE_ONLY)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND TRANSDUCT_INSTRUCTION_SETS avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND TRANSDUCT_INSTRUCTION_SETS neon)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT TRANSDUCT_SANITIZE)
  # Options that interleave the independent chains of rows that are worked on side by side.
  set(TRANSDUCT_INTERLEAVE -fschedule-insns -fsched-pressure)
endif()

# Builds one header once for each instruction set, with the compiler options that follow it.
function(transduct_cpu_kernels header)
  set(avx2_options -mavx2 -mfma -mf16c)
  set(avx512_options -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  foreach(isa IN LISTS TRANSDUCT_INSTRUCTION_SETS)
    set(source ${CMAKE_CURRENT_BINARY_DIR}/kernels_${isa}.cpp)
    file(CONFIGURE OUTPUT ${source} CONTENT
         "#define TRANSDUCT_ISA ${isa}\n#define TRANSDUCT_ISA_${isa}\n#include \"${header}\"\n")
    target_sources(transduct_core PRIVATE ${source})
    set(options -ffp-contract=fast -Wno-psabi ${ARGN} ${${isa}_options})
    set_source_files_properties(${source} TARGET_DIRECTORY transduct_core PROPERTIES
                                COMPILE_OPTIONS "${options}")
  endforeach()
endfunction()

# nvcc takes longer over the headers than over the kernels, so a part's files are built as one.
function(transduct_cuda_kernels)
  if(NOT TRANSDUCT_HAS_CUDA)
    return()
  endif()
  list(TRANSFORM ARGN REPLACE ".+" "#include \"${CMAKE_CURRENT_SOURCE_DIR}/\\0\"\n")
  string(CONCAT includes ${ARGN})
  set(source ${CMAKE_CURRENT_BINARY_DIR}/kernels.cu)
  file(CONFIGURE OUTPUT ${source} CONTENT "${includes}")
  target_sources(transduct_cuda PRIVATE ${source})
  set(options --ftz=true)  # The contract flushes subnormal float gradients.
  if(TRANSDUCT_TESTS)
    list(APPEND options
         --ptxas-options=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  endif()
  set_source_files_properties(${source} TARGET_DIRECTORY transduct_cuda PROPERTIES
                              COMPILE_OPTIONS "${options}")
endfunction()
