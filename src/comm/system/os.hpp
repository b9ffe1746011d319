// Brings the wrappers of system calls into namespace comm, whose code can then omit `os::`.
#pragma once

#include "runtime/os/backoff.hpp"
#include "runtime/os/deadline.hpp"
#include "runtime/os/descriptor.hpp"
#include "runtime/os/doorbell.hpp"
#include "runtime/os/socket.hpp"

namespace transduct::detail::comm {

using os::accept_from;
using os::Address;
using os::Backoff;
using os::check_interruption;
using os::checked;
using os::Clock;
using os::connect_to;
using os::Deadline;
using os::Descriptor;
using os::Doorbell;
using os::is_foreign;
using os::listen_at;
using os::longest_sleep;
using os::Seconds;
using os::SharedMemory;
using os::wait_for;
using os::Wakeup;

}  // namespace transduct::detail::comm
