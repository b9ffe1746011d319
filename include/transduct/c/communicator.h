/* Send and receive between ranks. Include transduct/transduct.h.
 *
 * Messages between two ranks match in the order of the calls, across all streams. A receive whose
 * count, dtype or tag is not the sender's fails, leaves its buffer untouched and drops the message.
 * A failure in queued work is returned by transduct_stream_synchronize, by transduct_comm_check, or
 * by the next call, which then queues nothing. */
#ifndef TRANSDUCT_C_COMMUNICATOR_H
#define TRANSDUCT_C_COMMUNICATOR_H

#include "transduct/c/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Any thread may use it. */
typedef struct transduct_comm_s* transduct_comm;

/* Zero is each field's default: transduct_comm_options options = {.size = sizeof options}; */
typedef struct transduct_comm_options {
  size_t size;             /* Of this struct. */
  const char* name;        /* Tells apart communicators that meet at one place. */
  transduct_device device; /* Where this rank's buffers and streams are. */
  double timeout;          /* Seconds that set-up or a transfer may stand still; 0 is 300. */
  const char* token;       /* The job's secret, needed across hosts; else TRANSDUCT_TOKEN. */
} transduct_comm_options;

/* Returns once all ranks have arrived at `rendezvous`: a path, which serves as a name on this host
 * and is never created, or "tcp://host:port", where rank 0 listens. `options` may be null. */
TRANSDUCT_API transduct_status transduct_comm_create(int32_t rank, int32_t size,
                                                     const char* rendezvous,
                                                     const transduct_comm_options* options,
                                                     transduct_comm* comm);
/* Takes rank, size and rendezvous from the variables that torchrun, mpirun or srun has set. */
TRANSDUCT_API transduct_status
transduct_comm_create_from_environment(const transduct_comm_options* options, transduct_comm* comm);
/* Waits for the queued transfers, and returns a failure that nobody has seen. The communicator is
 * gone either way. Messages that were sent can still be received. */
TRANSDUCT_API transduct_status transduct_comm_destroy(transduct_comm comm);

/* For a null communicator these give null, -1, 0, the CPU and 0. */
TRANSDUCT_API const char* transduct_comm_name(transduct_comm comm);
TRANSDUCT_API int32_t transduct_comm_rank(transduct_comm comm);
TRANSDUCT_API int32_t transduct_comm_size(transduct_comm comm);
TRANSDUCT_API transduct_device transduct_comm_device(transduct_comm comm);
TRANSDUCT_API double transduct_comm_timeout(transduct_comm comm);

/* Returns the failures of queued work that nobody has seen yet, as one. It does not wait. */
TRANSDUCT_API transduct_status transduct_comm_check(transduct_comm comm);
/* Fails all pending and later transfers, here and at the peers' ends. */
TRANSDUCT_API transduct_status transduct_comm_abort(transduct_comm comm);

/* The transfer starts after the stream's earlier work, and later work starts once the buffer is
 * reusable (send) or filled (recv). These two use tag 0. */
TRANSDUCT_API transduct_status transduct_send(const void* buffer, size_t count,
                                              transduct_dtype dtype, int32_t dest_rank,
                                              transduct_comm comm, transduct_stream stream);
TRANSDUCT_API transduct_status transduct_recv(void* buffer, size_t count, transduct_dtype dtype,
                                              int32_t source_rank, transduct_comm comm,
                                              transduct_stream stream);
TRANSDUCT_API transduct_status transduct_send_tagged(const void* buffer, size_t count,
                                                     transduct_dtype dtype, int32_t dest_rank,
                                                     int32_t tag, transduct_comm comm,
                                                     transduct_stream stream);
TRANSDUCT_API transduct_status transduct_recv_tagged(void* buffer, size_t count,
                                                     transduct_dtype dtype, int32_t source_rank,
                                                     int32_t tag, transduct_comm comm,
                                                     transduct_stream stream);

/* This thread's calls on `comm` between the two are checked at once, queued at the end, and
 * progress together, so that an exchange can't deadlock. Only here may a rank send to itself. The
 * end waits for the calls with a null stream. Groups nest, and the outermost end counts. */
TRANSDUCT_API transduct_status transduct_group_start(transduct_comm comm);
TRANSDUCT_API transduct_status transduct_group_end(transduct_comm comm);

#ifdef __cplusplus
}
#endif

#endif
