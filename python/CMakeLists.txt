find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS NB_DOMAIN transduct
  bindings/module.cpp
  bindings/decoder.cpp
  bindings/hooks.cpp
  bindings/gil.cpp
  bindings/interruption.cpp
  bindings/joint.cpp
  bindings/long_call.cpp
  bindings/memory.cpp
  bindings/rnnt.cpp
  bindings/runtime.cpp
  bindings/stream.cpp
  bindings/torch_threads.cpp
  bindings/view.cpp
)
if(TRANSDUCT_COMM)
  target_sources(_core PRIVATE bindings/communicator.cpp bindings/mailbox.cpp bindings/message.cpp)
else()
  target_sources(_core PRIVATE bindings/communicator_absent.cpp)
endif()
target_link_libraries(_core PRIVATE transduct_internal)
transduct_unity(_core)
transduct_unity(nanobind-static)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION transduct)
else()
  # Beside the sources, so that PYTHONPATH=python runs the working tree.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                         ${CMAKE_CURRENT_SOURCE_DIR}/transduct)
endif()
