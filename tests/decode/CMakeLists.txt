add_executable(decode_test decode_test.cpp)
target_link_libraries(decode_test PRIVATE transduct GTest::gtest_main)
foreach(isa IN LISTS TRANSDUCT_INSTRUCTION_SETS)
  add_test(NAME decode_${isa} COMMAND decode_test --gtest_brief=1)
  set_tests_properties(decode_${isa} PROPERTIES ENVIRONMENT TRANSDUCT_ISA=${isa}
                                                SKIP_REGULAR_EXPRESSION "but this CPU runs")
endforeach()

add_executable(c_decode_test decode_test.c)
set_target_properties(c_decode_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(c_decode_test PRIVATE -pedantic-errors)
target_link_libraries(c_decode_test PRIVATE transduct m)
add_test(NAME c_decode_test COMMAND c_decode_test)
