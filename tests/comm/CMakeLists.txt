transduct_test(comm_test backlog_test.cpp blocked_driver_test.cpp closing_test.cpp
  delivery_test.cpp direct_send_test.cpp failure_test.cpp matcher_test.cpp narrow_test.cpp
  rendezvous_test.cpp tcp_test.cpp ucx_settings_test.cpp)
target_compile_definitions(comm_test PRIVATE TRANSDUCT_HAS_UCX=$<BOOL:${TRANSDUCT_HAS_UCX}>)
set_tests_properties(comm_test PROPERTIES COST 100)  # The longest, so it starts first.
if(TRANSDUCT_SANITIZE)
  # UCX's hooks on mmap and madvise crash a program whose sanitizer intercepts them too.
  set_tests_properties(comm_test PROPERTIES ENVIRONMENT UCX_MEM_EVENTS=no)
endif()

add_executable(comm_c_test c_test.c)
target_link_libraries(comm_c_test PRIVATE transduct::transduct)
add_test(NAME comm_c_test COMMAND comm_c_test)
