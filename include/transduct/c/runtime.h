/* Statuses, devices, streams, events and threads. Include transduct/transduct.h. */
#ifndef TRANSDUCT_C_RUNTIME_H
#define TRANSDUCT_C_RUNTIME_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "transduct/export.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum transduct_status {
  TRANSDUCT_OK = 0,
  TRANSDUCT_INVALID_ARGUMENT = 1,
  TRANSDUCT_INVALID_DTYPE = 2,
  TRANSDUCT_OUT_OF_MEMORY = 3,
  TRANSDUCT_UNSUPPORTED = 4,
  TRANSDUCT_RUNTIME_ERROR = 5,
  TRANSDUCT_CANCELLED = 6
} transduct_status;

/* Integers rather than enums, so that a wrong value is an error and not undefined behaviour. */
typedef int32_t transduct_dtype;
enum {
  TRANSDUCT_FLOAT32 = 0,
  TRANSDUCT_FLOAT16 = 1,
  TRANSDUCT_BFLOAT16 = 2,
  TRANSDUCT_FLOAT64 = 3,
  TRANSDUCT_INT32 = 4,
  TRANSDUCT_INT64 = 5,
  TRANSDUCT_INT8 = 6,
  TRANSDUCT_INT16 = 7,
  TRANSDUCT_UINT8 = 8,
  TRANSDUCT_UINT16 = 9,
  TRANSDUCT_UINT32 = 10,
  TRANSDUCT_UINT64 = 11
};

typedef int32_t transduct_device_type;
enum { TRANSDUCT_CPU = 0, TRANSDUCT_CUDA = 1 };

/* All zeros is the CPU. */
typedef struct transduct_device {
  transduct_device_type type;
  int32_t index;
} transduct_device;

/* A call that is given a null stream blocks until it is done. */
typedef struct transduct_stream_s* transduct_stream;
typedef struct transduct_event_s* transduct_event;

/* Lets a caller cancel a long call, and follow its stages. Either function may be null. The struct
 * is copied in the call, but `context` must stay alive until the stream has done the work. */
typedef struct transduct_observer {
  size_t size;
  /* Is asked at the start, and then about every 10 ms by each of the call's threads, perhaps at
   * once. If it returns true, the call soon fails with TRANSDUCT_CANCELLED. Its outputs then hold
   * nothing of use, but plans, streams and threads all stay usable. */
  bool (*cancelled)(void* context);
  /* Is given the name of each stage as it begins, and null as it ends. */
  void (*stage)(void* context, const char* name);
  void* context;
} transduct_observer;

/* The message of this thread's last failed call, valid until its next one. */
TRANSDUCT_API const char* transduct_last_error(void);
TRANSDUCT_API const char* transduct_version(void);

TRANSDUCT_API transduct_status transduct_stream_create(transduct_device device,
                                                       transduct_stream* stream);
/* Wraps a cudaStream_t, 0 included, which must outlive the result. */
TRANSDUCT_API transduct_status transduct_stream_wrap_cuda(void* handle, int32_t device_index,
                                                          transduct_stream* stream);
/* The cudaStream_t of a CUDA stream, otherwise null. */
TRANSDUCT_API void* transduct_stream_cuda_handle(transduct_stream stream);
/* Queued work still runs; a host stream waits for it. */
TRANSDUCT_API void transduct_stream_destroy(transduct_stream stream);
/* Queues function(argument). On a CUDA stream it must not call CUDA. */
TRANSDUCT_API transduct_status transduct_stream_launch(transduct_stream stream,
                                                       void (*function)(void*), void* argument);
/* Makes an event at this point of the stream. The caller destroys it. */
TRANSDUCT_API transduct_status transduct_stream_record(transduct_stream stream,
                                                       transduct_event* event);
TRANSDUCT_API transduct_status transduct_stream_wait(transduct_stream stream,
                                                     transduct_event event);
/* Waits for the queued work, and returns its first failure, once. */
TRANSDUCT_API transduct_status transduct_stream_synchronize(transduct_stream stream);
TRANSDUCT_API transduct_status transduct_event_synchronize(transduct_event event);
TRANSDUCT_API void transduct_event_destroy(transduct_event event);

/* Sets the number of threads for CPU work, from 1 to 1024. */
TRANSDUCT_API transduct_status transduct_set_num_threads(int32_t count);

/* A host program's thread pool: calls body(argument) `count` times, as concurrently as it can,
 * and returns when all have returned. */
typedef void (*transduct_parallel_for)(void* context, int count, void (*body)(void*),
                                       void* argument);
/* Runs CPU work on the host's threads. Null restores ours, and so does a fork, in the child. */
TRANSDUCT_API void transduct_set_parallel_for(transduct_parallel_for parallel_for, void* context);

#ifdef __cplusplus
}
#endif

#endif
