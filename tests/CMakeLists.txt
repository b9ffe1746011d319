# Test code is quick to compile this way; the library keeps its own optimisation.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-O0>")

if(CMAKE_CROSSCOMPILING)
  # Debian ships GoogleTest's source for this.
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(INSTALL_GTEST OFF CACHE BOOL "")
  add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL SYSTEM)
  add_compile_definitions(TRANSDUCT_UNDER_QEMU)
else()
  find_package(GTest REQUIRED)
endif()
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

# One GoogleTest program, run as one CTest test.
function(transduct_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE transduct_internal GTest::gtest_main)
  transduct_unity(${name})
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endfunction()

# The tests `name`_baseline, `name`_avx2 and so on, each of which runs a GoogleTest program with the
# further arguments. A set that this CPU can't run is skipped.
function(transduct_test_each_instruction_set name program)
  set(skip_status 77)
  set(check ${PROJECT_SOURCE_DIR}/tests/instruction_set_check.cpp)
  target_sources(${program} PRIVATE ${check})
  set_source_files_properties(${check} PROPERTIES
    COMPILE_DEFINITIONS TRANSDUCT_SKIP_STATUS=${skip_status})
  foreach(isa IN LISTS TRANSDUCT_INSTRUCTION_SETS)
    add_test(NAME ${name}_${isa} COMMAND ${program} --gtest_brief=1 ${ARGN})
    set_tests_properties(${name}_${isa} PROPERTIES ENVIRONMENT TRANSDUCT_ISA=${isa}
                                                   SKIP_RETURN_CODE ${skip_status})
  endforeach()
endfunction()

add_subdirectory(runtime)
add_subdirectory(memory)
add_subdirectory(kernels)
add_subdirectory(contract)
add_subdirectory(decode)
if(TRANSDUCT_COMM AND NOT CMAKE_CROSSCOMPILING)  # Its many processes are too slow under qemu.
  add_subdirectory(comm)
endif()
add_subdirectory(c_api)
# The executor has one thread, so TSan has nothing to see.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT TRANSDUCT_SANITIZE STREQUAL "thread")
  add_subdirectory(emulator)
endif()
