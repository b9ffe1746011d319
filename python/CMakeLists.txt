# scikit-build-core names the component of the stable ABI from Python 3.12. Without that component,
# nanobind builds for the one version of Python.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
                                             ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN transduct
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
  target_sources(_core PRIVATE bindings/communicator.cpp bindings/matcher.cpp bindings/message.cpp)
else()
  target_sources(_core PRIVATE bindings/communicator_absent.cpp)
endif()
get_target_property(nanobind_library _core LINK_LIBRARIES)  # Its name depends on the ABI.
transduct_unity(${nanobind_library})
transduct_unity(_core)
target_link_libraries(_core PRIVATE transduct_internal)

set(exports ${CMAKE_CURRENT_SOURCE_DIR}/bindings/exports.map)
target_link_options(_core PRIVATE LINKER:--version-script=${exports})
set_property(TARGET _core APPEND PROPERTY LINK_DEPENDS ${exports})

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION transduct)
else()
  # Beside the sources, so that PYTHONPATH=python runs the working tree.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                         ${CMAKE_CURRENT_SOURCE_DIR}/transduct)
endif()
