// What is refused at the call, before anything is queued.
#pragma once

#include <span>

#include "comm/channel/transfer.hpp"

namespace transduct::detail::comm {

/// Throws for a rank outside a job of `size`, and for a bad count or buffer.
void check_message(const Message& message, int size);
/// The same, but for the rank.
void check_buffer(const Message& message);
/// Throws unless `stream` is null, or can order the message's memory.
void check_stream(const Message& message, const Stream& stream);
/// Throws for calls of `rank` that can't progress together: a message to itself that has no
/// partner, or a receive into memory that another call uses at the same time.
void check_group(int rank, std::span<const Call> calls);

}  // namespace transduct::detail::comm
