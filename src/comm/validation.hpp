// The checks that a call makes before it queues anything.
#pragma once

#include <span>

#include "comm/channel/transfer.hpp"

namespace transduct::detail::comm {

/// Throws for a rank outside a job of `size`, and for a bad count or buffer.
void check_message(const Message& message, int size);
/// Throws for a bad count or buffer.
void check_buffer(const Message& message);
/// Throws unless `stream` is null, or can order the message's memory.
void check_stream(const Message& message, const Stream& stream);
/// Throws if the calls of a group, made by `rank`, can't progress together: if a message to that
/// rank itself has no partner, or if a receive writes memory that another call uses at the same
/// time.
void check_group(int rank, std::span<const Call> calls);

}  // namespace transduct::detail::comm
