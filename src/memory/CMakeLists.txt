target_sources(transduct_core PRIVATE
  address_book.cpp allocator.cpp away_blocks.cpp buffer.cpp free_ranges.cpp
  host_heap.cpp host_pages.cpp paged_pool.cpp policy_pools.cpp policy_references.cpp policy_reports.cpp
  policy_search.cpp registry.cpp snapshot.cpp stream_pool.cpp upstream_pool.cpp)
transduct_cuda_sources(SOURCES cuda/pages.cpp STAND_IN cuda/absent.cpp)
