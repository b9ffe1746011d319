/* The stream-ordered allocator. Include transduct/transduct.h. Any thread may call it.
 * The null stream stands for the host: what it is given is usable at once, and what it releases is
 * no longer in use. An error leaves the allocator and its blocks as they were. */
#ifndef TRANSDUCT_C_ALLOCATOR_H
#define TRANSDUCT_C_ALLOCATOR_H

#include "transduct/c/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct transduct_allocator_s* transduct_allocator;

/* A handle on allocated memory, to be copied freely. Stale once every reference is released. */
typedef struct transduct_block {
  void* ptr; /* Aligned to 256 bytes, unless adopted. Null for zero bytes. */
  size_t nbytes;
  uint64_t opaque[4];
} transduct_block;

/* Set `size` to its sizeof, and the rest to zero for the defaults. */
typedef struct transduct_allocator_options {
  size_t size;
  size_t limit; /* The most bytes to reserve. 0 is no limit. */
  /* Where memory comes from instead of mapped pages. Null means that there is none. No lock of
   * the allocator is held in either function. Threads take turns at them. */
  void* (*upstream_allocate)(void* context, size_t nbytes);
  void (*upstream_release)(void* context, void* ptr, size_t nbytes);
  /* Told of each block that is live at destruction. By default a line goes to stderr. */
  void (*on_leak)(void* context, void* ptr, size_t nbytes);
  void* context;
} transduct_allocator_options;

/* Set `size` to its sizeof. The fields are those of transduct/allocator_stats.hpp. */
typedef struct transduct_allocator_stats {
  size_t size;
  uint64_t allocated, reserved, peak_allocated, peak_reserved, pending, adopted, moved;
  uint64_t allocations, birth_recycles, borrow_recycles, local_recycles, homecomings;
  uint64_t waits, failures;
} transduct_allocator_stats;

/* Set `size` to its sizeof. */
typedef struct transduct_stream_stats {
  size_t size;
  uint64_t stream; /* The id by which records name it. */
  uint64_t allocated, peak_allocated, cached, borrowed;
  uint64_t allocations, birth_recycles, borrow_recycles, local_recycles;
} transduct_stream_stats;

typedef int32_t transduct_action;
enum {
  TRANSDUCT_ACTION_ALLOCATE = 0, /* A block, and its first reference. */
  TRANSDUCT_ACTION_SHARE = 1,
  TRANSDUCT_ACTION_RELEASE = 2,
  TRANSDUCT_ACTION_FREE = 3, /* Follows the release of a block's last reference. */
  TRANSDUCT_ACTION_RESERVE = 4,
  TRANSDUCT_ACTION_UNRESERVE = 5,
  TRANSDUCT_ACTION_OUT_OF_MEMORY = 6
};

typedef struct transduct_record {
  transduct_action action;
  uint64_t stream, address, nbytes;
  uint64_t time_us; /* Since the Unix epoch. */
} transduct_record;

/* `options` may be null. */
TRANSDUCT_API transduct_status
transduct_allocator_create(transduct_device device, const transduct_allocator_options* options,
                           transduct_allocator* allocator);
/* The process's own allocator for `device`. Destroying the handle leaves it as it is. */
TRANSDUCT_API transduct_status transduct_allocator_default(transduct_device device,
                                                           transduct_allocator* allocator);
/* Waits for its streams, then reports and reclaims the live blocks. */
TRANSDUCT_API void transduct_allocator_destroy(transduct_allocator allocator);

/* A block of at most 2^46 bytes for the later work of `stream`, which holds one reference. */
TRANSDUCT_API transduct_status transduct_allocate(transduct_allocator allocator, size_t nbytes,
                                                  transduct_stream stream, transduct_block* block);
/* A block straight from the device pool, which it returns to. The null stream holds it. */
TRANSDUCT_API transduct_status transduct_allocate_direct(transduct_allocator allocator,
                                                         size_t nbytes, transduct_block* block);
/* Makes a block of outside memory. `deleter`, which may be null, runs within some call after the
 * block's uses are complete. If this call fails, the memory stays the caller's. */
TRANSDUCT_API transduct_status transduct_adopt(transduct_allocator allocator, void* ptr,
                                               size_t nbytes,
                                               void (*deleter)(void* context, void* ptr),
                                               void* context, transduct_stream stream,
                                               transduct_block* block);
/* Gives `stream` a reference, and orders it after the block's allocation. */
TRANSDUCT_API transduct_status transduct_share(transduct_allocator allocator, transduct_block block,
                                               transduct_stream stream);
/* Drops a reference of `stream`. Work that is queued there already may still use the block. */
TRANSDUCT_API transduct_status transduct_release(transduct_allocator allocator,
                                                 transduct_block block, transduct_stream stream);
/* Moves a block to the device pool. The references of `stream` pass to the null stream. */
TRANSDUCT_API transduct_status transduct_detach(transduct_allocator allocator,
                                                transduct_block block, transduct_stream stream);
/* Gives back the free memory whose uses are complete. */
TRANSDUCT_API transduct_status transduct_allocator_trim(transduct_allocator allocator);

TRANSDUCT_API transduct_status transduct_allocator_get_stats(transduct_allocator allocator,
                                                             transduct_allocator_stats* stats);
TRANSDUCT_API transduct_status transduct_allocator_get_stream_stats(transduct_allocator allocator,
                                                                    transduct_stream stream,
                                                                    transduct_stream_stats* stats);

/* Starts anew, with records for the present memory. The last `max_records` are kept. */
TRANSDUCT_API transduct_status transduct_allocator_start_recording(transduct_allocator allocator,
                                                                   size_t max_records);
TRANSDUCT_API transduct_status transduct_allocator_stop_recording(transduct_allocator allocator);
/* Calls `visit` on each record, oldest first. */
TRANSDUCT_API transduct_status transduct_allocator_visit_records(
    transduct_allocator allocator, void (*visit)(void* context, const transduct_record* record),
    void* context);
/* Writes a file for PyTorch's memory viewer. */
TRANSDUCT_API transduct_status transduct_allocator_dump_snapshot(transduct_allocator allocator,
                                                                 const char* path);

#ifdef __cplusplus
}
#endif

#endif
