transduct_test(runtime_test stream_test.cpp system_test.cpp threads_test.cpp)

add_library(planted SHARED planted_library.c)
set_target_properties(planted PROPERTIES SOVERSION 12 LIBRARY_OUTPUT_DIRECTORY planted)
add_dependencies(runtime_test planted)
target_compile_definitions(runtime_test PRIVATE PLANTED_LIBRARY="$<TARGET_FILE:planted>")
