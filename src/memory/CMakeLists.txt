target_sources(transduct_core PRIVATE
  allocator.cpp blocks_by_address.cpp buffer.cpp free_ranges.cpp host_heap.cpp host_pages.cpp
  paged_pool.cpp pending_blocks.cpp policy_pools.cpp policy_references.cpp policy_reports.cpp
  policy_search.cpp registry.cpp snapshot.cpp stream_pool.cpp upstream_pool.cpp)
transduct_cuda_sources(SOURCES cuda/pages.cpp STAND_IN cuda/absent.cpp)
