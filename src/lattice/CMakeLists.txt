target_sources(transduct_core PRIVATE fault.cpp plan_variant.cpp cpu/prepare.cpp)
transduct_cuda_kernels(cuda/prepare.cu cuda/two_arcs.cu cuda/any_arcs.cu cuda/cells.cu)
