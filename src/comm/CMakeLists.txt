if(NOT TRANSDUCT_COMM)
  target_sources(transduct_core PRIVATE absent.cpp)
  return()
endif()

target_sources(transduct_core PRIVATE
  communicator.cpp engine.cpp engine_lifetime.cpp connector.cpp validation.cpp
  channel/transfer_queue.cpp message/overlap.cpp message/strided.cpp
  device/copy_stream.cpp device/device_context.cpp device/staging.cpp
  matching/peer_link.cpp matching/matcher.cpp
  network/network_proxy.cpp tcp/transport.cpp
  rendezvous/environment.cpp rendezvous/frame.cpp rendezvous/listener.cpp rendezvous/rendezvous.cpp)
transduct_cuda_sources(SOURCES cuda/accelerator.cu STAND_IN cuda/absent.cpp)

# Only UCX's headers are needed: the library is loaded on first use.
set(TRANSDUCT_UCX AUTO CACHE STRING "The UCX transport, for RDMA: ON, OFF, or AUTO (if UCX is found)")
if(TRANSDUCT_UCX STREQUAL "AUTO")
  if(NOT CMAKE_CROSSCOMPILING)  # It would find the build machine's.
    find_package(ucx 1.10 CONFIG QUIET)
  endif()
elseif(TRANSDUCT_UCX)
  find_package(ucx 1.10 CONFIG REQUIRED)
endif()
if(TRANSDUCT_UCX AND TARGET ucx::ucp)
  get_target_property(ucx_headers ucx::ucp INTERFACE_INCLUDE_DIRECTORIES)
  target_include_directories(transduct_core SYSTEM PRIVATE ${ucx_headers})
  target_sources(transduct_core PRIVATE ucx/transport.cpp)
  set(TRANSDUCT_HAS_UCX ON CACHE INTERNAL "")
else()
  target_sources(transduct_core PRIVATE ucx/absent.cpp)
  set(TRANSDUCT_HAS_UCX OFF CACHE INTERNAL "")
endif()
message(STATUS "transduct: UCX transport ${TRANSDUCT_HAS_UCX}")
