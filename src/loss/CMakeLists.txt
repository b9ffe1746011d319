target_sources(transduct_core PRIVATE bind.cpp plan.cpp rnnt.cpp cpu/run.cpp)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT TRANSDUCT_SANITIZE)
  # Interleaves the independent chains of rows that are worked on side by side.
  set(interleave -fschedule-insns -fsched-pressure)
endif()
transduct_cpu_kernels(loss/cpu/build.hpp ${interleave})

transduct_cuda_sources(SOURCES cuda/run.cpp STAND_IN cuda/absent.cpp)
transduct_cuda_kernels(cuda/scores.cu cuda/gradient.cu)
