transduct_test(kernels_test math_test.cpp)
