target_sources(transduct_core PRIVATE plan.cpp rnnt.cpp cpu/run.cpp)
transduct_cpu_kernels(loss/cpu/build.hpp ${TRANSDUCT_INTERLEAVE})

transduct_cuda_sources(SOURCES cuda/run.cpp STAND_IN cuda/absent.cpp)
transduct_cuda_kernels(cuda/scores.cu cuda/gradient.cu)
