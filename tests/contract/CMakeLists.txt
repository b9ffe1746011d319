# One contract suite, linked to each back end and run on each instruction set. This folder has its
# references and tensors; the cases are in the folders of the parts that they test.
add_library(contract_references OBJECT batch.cpp family.cpp joiner.cpp reference.cpp)
target_compile_options(contract_references PRIVATE -O1)
add_library(contract_cases OBJECT ../lattice/outputs_test.cpp ../lattice/variants_test.cpp
                                  ../loss/interface_test.cpp
                                  ../loss/values_test.cpp ../joint/joint_test.cpp
                                  ../joint/shortlist_test.cpp)
add_library(contract_suite INTERFACE)
foreach(part contract_references contract_cases)
  target_link_libraries(${part} PUBLIC transduct_core GTest::gtest_main)
  target_link_libraries(contract_suite INTERFACE ${part} $<TARGET_OBJECTS:${part}>)
  transduct_unity(${part})
endforeach()

add_executable(loss_test cpu_test.cpp observer_test.cpp ../joint/external_joiner_test.cpp)
transduct_unity(loss_test)
target_link_libraries(loss_test PRIVATE contract_suite transduct_internal)

if(TRANSDUCT_SANITIZE STREQUAL "thread")
  # Only these are large enough to use threads, or use streams.
  set(filter --gtest_filter=Cpu.*:Observer.*:Phases.*:Joint.Large*:Values.Precision*)
endif()
transduct_test_each_instruction_set(loss loss_test ${filter})

# No wide instruction may leak into what an older CPU runs.
find_program(QEMU_X86_64 qemu-x86_64)
if(QEMU_X86_64 AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64" AND NOT TRANSDUCT_SANITIZE)
  foreach(cpu Nehalem Haswell)
    add_test(NAME loss_on_${cpu} COMMAND ${QEMU_X86_64} -cpu ${cpu} $<TARGET_FILE:loss_test>
                                         --gtest_brief=1 --gtest_filter=Values.Equal*:Values.Huge*:Joint.Backward*:Variants.Best*:Phases.*)
  endforeach()
endif()
