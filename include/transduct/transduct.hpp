// The C++ interface of transduct.
#pragma once

#include "transduct/allocator.hpp"
#include "transduct/buffer.hpp"
#include "transduct/communicator.hpp"
#include "transduct/decoder.hpp"
#include "transduct/device.hpp"
#include "transduct/dtype.hpp"
#include "transduct/error.hpp"
#include "transduct/joint.hpp"
#include "transduct/observer.hpp"
#include "transduct/rnnt.hpp"
#include "transduct/stream.hpp"
#include "transduct/threads.hpp"
#include "transduct/version.hpp"
