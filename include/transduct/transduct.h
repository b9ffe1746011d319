/* The C interface of transduct. */
#ifndef TRANSDUCT_H
#define TRANSDUCT_H

#include "transduct/c/allocator.h"
#include "transduct/c/communicator.h"
#include "transduct/c/decoder.h"
#include "transduct/c/joint.h"
#include "transduct/c/rnnt.h"
#include "transduct/c/runtime.h"

#endif
