target_sources(transduct_core PRIVATE tensor_checks.cpp)
if(TRANSDUCT_HAS_CUDA)
  target_sources(transduct_cuda PRIVATE cuda/cublas.cpp)
endif()
