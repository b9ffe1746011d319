target_sources(transduct_core PRIVATE bind.cpp fault.cpp plan.cpp plan_variant.cpp cpu/prepare.cpp
                                      cpu/run.cpp)
transduct_cpu_kernels(lattice/cpu/build.hpp ${TRANSDUCT_INTERLEAVE})

if(TRANSDUCT_HAS_CUDA)
  target_sources(transduct_cuda PRIVATE cuda/run.cpp)
endif()
transduct_cuda_kernels(cuda/prepare.cu cuda/two_arcs.cu cuda/any_arcs.cu cuda/cells.cu)
