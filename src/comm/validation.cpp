#include "comm/validation.hpp"

#include <algorithm>
#include <vector>

#include "comm/message/overlap.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::comm {
namespace {

/// Throws unless a group has as many sends to its own rank as receives from it. Nothing outside the
/// group could take such a message.
void check_pairing(int rank, std::span<const Call> calls) {
  int sends = 0, receives = 0;
  for (const Call& call : calls) {
    const Message& message = call.transfer->message;
    if (message.peer != rank) continue;
    if (message.sending) {
      ++sends;
    } else {
      ++receives;
    }
  }
  require(sends == receives, "a send to oneself and its recv must be in one group, but rank ", rank,
          " has ", sends, " such sends and ", receives, " such receives");
}

/// Whether two calls of a group may use the same memory. Sends only read, and receives from one
/// peer write one after the other.
bool may_share_memory(const Message& one, const Message& other) {
  return one.sending == other.sending && (one.sending || one.peer == other.peer);
}

/// Guesses, without sorting or allocating, whether any arrays of a group need `check_overlap`.
bool may_overlap(std::span<const Call> calls) {
  constexpr std::size_t few = 32;  // For more calls, sorting is quicker than comparing all pairs.
  if (calls.size() > few) return true;
  struct Range {
    std::uintptr_t begin, end;
  } ranges[few];
  // The receives fill `ranges` from the front, and the sends from the back.
  std::size_t receives = 0, first_send = calls.size();
  for (const Call& call : calls) {
    const Message& message = call.transfer->message;
    if (message.layout != nullptr) return true;
    const auto begin = reinterpret_cast<std::uintptr_t>(message.data);
    ranges[message.sending ? --first_send : receives++] = {begin, begin + message.bytes()};
  }
  bool found = false;
  for (std::size_t i = 0; i < receives; ++i) {
    for (std::size_t j = i + 1; j < calls.size(); ++j) {
      found |= std::max(ranges[i].begin, ranges[j].begin) < std::min(ranges[i].end, ranges[j].end);
    }
  }
  return found;
}

void check_overlap(std::span<const Call> calls) {
  struct Use {
    Footprint memory;
    const Message* message;
  };
  std::vector<Use> uses;
  uses.reserve(calls.size());
  for (const Call& call : calls) {
    const Message& message = call.transfer->message;
    if (message.count == 0) continue;
    uses.push_back({{message.data, message.bytes(), message.layout.get()}, &message});
  }
  std::ranges::sort(uses, {}, [](const Use& use) { return use.memory.first; });
  for (auto one = uses.begin(); one != uses.end(); ++one) {
    for (auto other = one + 1; other != uses.end(); ++other) {
      if (other->memory.first > one->memory.last) break;
      if (may_share_memory(*one->message, *other->message)) continue;
      if (!overlap(one->memory, other->memory)) continue;
      fail(ErrorCode::invalid_argument, "the buffers of the ", one->message->describe(),
           " and the ", other->message->describe(),
           " overlap, but the calls of a group run at once; receive into other memory");
    }
  }
}

}  // namespace

void check_message(const Message& message, int size) {
  require(message.peer >= 0 && message.peer < size, message.verb(),
          message.sending ? ": dest is rank " : ": source is rank ", message.peer,
          ", but the ranks are 0 to ", size - 1);
  check_buffer(message);
}

void check_buffer(const Message& message) {
  require(is_valid_size(message.count, message.element), message.verb(), ": count ", message.count,
          " overflows; a message has less than 2^63 bytes");
  require(message.data != nullptr || message.count == 0, message.verb(), ": buffer is null");
}

void check_stream(const Message& message, const Stream& stream) {
  if (!stream) return;
  const Device device = message.device ? message.device->accelerator().device() : Device::cpu();
  if (stream.device() != device) {
    fail(ErrorCode::invalid_argument, message.verb(), ": stream is on ", to_string(stream.device()),
         ", but the buffer is on ", to_string(device));
  }
  if (message.device != nullptr) message.device->accelerator().check_stream(stream);
}

void check_group(int rank, std::span<const Call> calls) {
  check_pairing(rank, calls);
  if (may_overlap(calls)) check_overlap(calls);
}

}  // namespace transduct::detail::comm
