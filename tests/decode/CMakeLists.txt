add_executable(decode_test decode_test.cpp)
target_link_libraries(decode_test PRIVATE transduct GTest::gtest_main)
transduct_test_each_instruction_set(decode decode_test)

add_executable(c_decode_test decode_test.c)
set_target_properties(c_decode_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(c_decode_test PRIVATE -pedantic-errors)
target_link_libraries(c_decode_test PRIVATE transduct m)
add_test(NAME c_decode_test COMMAND c_decode_test)
