// A channel connects this rank with one peer. It has a ring in each direction, a queue of transfers
// for each ring, and a socket on which either side learns that the other has left.
#pragma once

#include <poll.h>

#include <memory>
#include <mutex>

#include "comm/channel/transfer_queue.hpp"
#include "comm/device/staging.hpp"

namespace transduct::detail::comm {

/// The host memory of a channel. It holds a StagingClaim, which decides which rank allocates the
/// device staging, then the ring that the lower rank writes, and then the ring that the higher rank
/// writes. On one host both ranks map the same segment. Between hosts each rank has its own, and
/// the proxies keep the two alike.
struct Segment {
  /// On one host, chunks are short, so that the ring stays in cache and the receiver copies one
  /// chunk out while the sender copies the next in.
  static constexpr std::size_t local_chunk_bytes = std::size_t{16} << 10;
  static constexpr std::size_t network_chunk_bytes = std::size_t{128} << 10;
  static constexpr std::size_t first_ring = cache_line_pair;
  static_assert(sizeof(StagingClaim) <= first_ring);

  std::shared_ptr<SharedMemory> memory;
  std::size_t chunk_bytes;
  Ring::Layout layout = Ring::Layout::apart;

  static constexpr std::size_t size(std::size_t chunk_bytes) {
    return first_ring + 2 * Ring::size(chunk_bytes);
  }
  /// Makes a segment that a peer on this host can map.
  static Segment create(std::size_t chunk_bytes = local_chunk_bytes) {
    return {std::make_shared<SharedMemory>(size(chunk_bytes)), chunk_bytes};
  }
  /// Makes a segment for a proxy. Only the pages that messages touch take memory, and direct
  /// payloads touch none.
  static Segment for_network() {
    return {std::make_shared<SharedMemory>(size(network_chunk_bytes), SharedMemory::Unreserved()),
            network_chunk_bytes, Ring::Layout::interleaved};
  }

  /// Returns which of the two rings, 0 or 1, serves this direction. A rank that sends to itself
  /// writes and reads ring 0.
  static std::size_t half(int from, int to) { return from > to ? 1 : 0; }

  std::size_t offset_of_ring(int from, int to) const {
    return first_ring + half(from, to) * Ring::size(chunk_bytes);
  }
  Ring ring(int from, int to) const {
    return {memory->data() + offset_of_ring(from, to), chunk_bytes, layout};
  }
};

/// This rank's side of a channel. The other end of the rings is served by the peer itself or, if
/// the peer is on another host, by this rank's Proxy.
class Channel {
 public:
  Channel(const TransferQueue::Ends& ends, Segment memory, Descriptor socket,
          std::unique_ptr<SharedMemory> peer_doorbell = nullptr)
      : ends(ends),
        segment(std::move(memory)),
        health(ends.peer, std::move(socket), ends.own_doorbell, ends.peer_doorbell, medium()),
        outgoing(true, segment.ring(ends.rank, ends.peer), ends, health, direct_if_used()),
        incoming(false, segment.ring(ends.peer, ends.rank), ends, health, nullptr),
        peer_doorbell_(std::move(peer_doorbell)) {}

  /// Prepares both queues for arrays in device memory. Later calls do nothing. If `by_ipc`, the
  /// peer has a device on this host, and chunks pass through device memory that both ranks map.
  /// Otherwise the device copies chunks to and from the host rings.
  void attach(DeviceContext& device, bool by_ipc) {
    constexpr int poll_ms = 1;  // Nothing tells a rank that its peer has finished allocating.
    const Deadline deadline(ends.timeout);
    while (!try_to_attach(device, by_ipc)) {
      if (deadline.passed()) {
        fail(ErrorCode::runtime, "timed out after ", deadline.seconds(), " s waiting for rank ",
             ends.peer, " to allocate device staging");
      }
      poll(nullptr, 0, std::min(deadline.next_sleep(), poll_ms));
    }
  }

  /// Whether the peer has yet to read chunks that lie in this process's device memory, and would
  /// lose them if this process freed it.
  bool holds_unread_messages() {
    const std::lock_guard held(device_mutex_);
    return staging_ && staging_->is_lent() && ends.peer != ends.rank && !outgoing.is_drained();
  }

  /// Returns `direct`, or null if this channel stages every outgoing chunk.
  DirectPayloads* direct_if_used() { return medium() == Medium::tcp ? &direct : nullptr; }

  /// Fails every queued transfer with `reason`, and tells the peer `why`.
  void shut(CloseReason why, const std::string& reason) {
    health.break_off(why, reason);
    outgoing.inspect();
    incoming.inspect();
  }

  const TransferQueue::Ends ends;
  const Segment segment;
  Health health;
  DirectPayloads direct;
  TransferQueue outgoing;
  TransferQueue incoming;
  /// Between hosts, the number of outgoing chunks that the peer has acknowledged as arrived.
  std::atomic<std::uint64_t> delivered{0};

 private:
  Medium medium() const {
    if (ends.proxy == nullptr) return Medium::shared_memory;
    return ends.proxy->uses_channel_socket() ? Medium::tcp : Medium::ucx;
  }

  /// Returns false while the peer is still allocating the device memory that both ranks will map.
  bool try_to_attach(DeviceContext& device, bool by_ipc) {
    const std::lock_guard held(device_mutex_);
    if (staging_) return true;
    if (health.is_broken()) fail(ErrorCode::runtime, health.reason());
    for (DeviceContext::BorrowedCopyStream& copy_stream : copy_streams_) {
      if (!copy_stream) copy_stream = device.borrow_copy_stream();
    }
    constexpr std::size_t ring_bytes = Ring::slots * TransferQueue::device_chunk_bytes;
    staging_ = by_ipc ? Staging::share(device, segment.memory, 2 * ring_bytes, health)
                      : Staging::pin(device, segment.memory);
    if (!staging_) return false;
    const auto route = [&](int from, int to, CopyStream* copy_stream) {
      TransferQueue::DeviceRoute found{.copy_stream = copy_stream};
      if (by_ipc) {
        found.staging = staging_->data() + Segment::half(from, to) * ring_bytes;
      } else {
        found.ring = staging_->data() + segment.offset_of_ring(from, to);
      }
      return found;
    };
    outgoing.set_route(route(ends.rank, ends.peer, copy_streams_[0].get()));
    incoming.set_route(route(ends.peer, ends.rank, copy_streams_[1].get()));
    return true;
  }

  /// Keeps the memory of `ends.peer_doorbell` mapped.
  std::unique_ptr<SharedMemory> peer_doorbell_;
  std::mutex device_mutex_;
  DeviceContext::BorrowedCopyStream copy_streams_[2];  // Each queue has one.
  std::unique_ptr<Staging> staging_;
};

}  // namespace transduct::detail::comm
