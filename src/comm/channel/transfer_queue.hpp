#pragma once

#include <mutex>
#include <optional>

#include "comm/channel/direct_payloads.hpp"
#include "comm/channel/proxy.hpp"
#include "comm/channel/ring.hpp"
#include "comm/channel/transfer.hpp"
#include "comm/status/health.hpp"
#include "runtime/os/spin_lock.hpp"

namespace transduct::detail::comm {

/// Returns the error message of a receive that expects another count, dtype or tag than was sent.
std::string describe_mismatch(const Header& sent, const Header& expected);

/// The in-order protocol, for one direction of a channel. Transfers wait in the order of their
/// calls, and the first moves through the ring chunk by chunk. So the n-th send meets the n-th
/// receive, and a message that has no receive yet stays in the ring or with its sender.
///
/// A queue has no thread, never waits for the peer, and never calls a device's driver. Whichever
/// thread wants a transfer done calls `advance` until it is. Thread-safe.
class alignas(cache_line_pair) TransferQueue {
 public:
  /// The two ranks of a channel, and how to wake each.
  struct Ends {
    int rank;
    int peer;
    Doorbell own_doorbell;
    Doorbell peer_doorbell;
    Seconds timeout;
    Proxy* proxy = nullptr;  ///< This is null unless the peer is on another host.
  };

  /// Where a device copies this queue's chunks to or from. Either `staging` or `ring` is set.
  struct DeviceRoute {
    /// Device memory that the peer maps too, with room for a chunk in each slot.
    std::byte* staging = nullptr;
    std::byte* ring = nullptr;  ///< The host ring, at its address for the device.
    CopyStream* copy_stream = nullptr;
  };

  /// What a thread that is about to sleep has to know.
  struct Inspection {
    bool moved = false;
    /// True if the queue waits for the device, which rings no doorbell.
    bool needs_polling = false;
  };

  static constexpr std::size_t device_chunk_bytes = std::size_t{512} << 10;

  /// `direct` is null if the queue stages every chunk.
  TransferQueue(bool sending, Ring ring, const Ends& ends, Health& health, DirectPayloads* direct);

  Health& health() const { return health_; }
  std::uint32_t doorbell_bit() const { return own_bit_; }
  bool has_background_work() const { return in_background_.load() > 0; }
  /// Whether the queue has transfers whose calls have returned.
  bool has_queued_work() const { return queued_.load() > 0; }

  /// Call this before the first transfer of device memory is pushed.
  void set_route(DeviceRoute route) { route_ = route; }
  CopyStream& copy_stream() const { return *route_.copy_stream; }

  /// Appends `transfer` to the queue. This takes no lock, so it does not wait for a thread that is
  /// copying.
  void push(Transfer& transfer);

  /// Pushes a transfer for which only the calling thread will wait, and advances the queue.
  void push_and_advance(Transfer& transfer);
  /// Prefetches what the next message will touch, so that the cache misses of a group's queues
  /// overlap.
  void prefetch(std::uint64_t message_bytes) const;

  /// Moves at most one ring's worth of chunks, unless another thread holds the lock. Returns
  /// whether anything moved.
  bool advance();

  /// The slow form of `advance`, for a thread that is about to sleep. It waits for the lock, and
  /// also breaks the channel off if the queue has stood still for the timeout. The timeout runs
  /// once a transfer is awaited and its stream has reached it. With `count_unreached`, as during
  /// closing, it runs for any transfer.
  Inspection inspect(bool count_unreached = false);

  /// Returns how many chunks an outgoing queue has published.
  std::uint64_t published();
  /// Whether the reader has released every chunk that an outgoing queue has published.
  bool is_drained();

 private:
  /// How far the first transfer has come.
  struct Cursor {
    // These five are the sender's, even on a mismatch: they say how many chunks to drop.
    std::uint64_t count = 0;
    std::int32_t tag = 0;
    Element element = 0;
    std::uint8_t on_device = 0;
    std::uint8_t narrow = 0;

    std::uint64_t offset = 0;
    std::uint64_t total = 0;
    bool ready = false;
    bool begun = false;
    bool mismatched = false;
    bool abandoned = false;  // The peer has left, so the message can't be completed.

    Header header() const {
      return {
          .count = count, .tag = tag, .element = element, .on_device = on_device, .narrow = narrow};
    }
  };

  bool may_move() const;
  bool advance_locked();
  bool move_queue();
  bool awaits_direct_payloads();
  void append(Transfer& oldest, Transfer& newest);
  void adopt_pushed();
  bool move(Transfer& transfer, std::uint64_t limit);
  void begin(const Transfer& transfer);
  void start_chunk(const Transfer& transfer);
  void pass_copied_chunks();
  Header header_of(const Message& message) const;
  void finish(const std::string& problem = {});
  void abandon(const std::string& problem);
  void watch(bool count_unreached);

  const bool sending_;
  const Ends ends_;
  const std::uint32_t own_bit_;
  const std::uint32_t peer_bit_;
  Health& health_;
  DirectPayloads* const direct_;
  DeviceRoute route_;
  // Transfers that `push` has added and the queue has yet to adopt, newest first.
  std::atomic<Transfer*> pushed_{nullptr};
  std::atomic<int> in_background_{0};
  std::atomic<int> queued_{0};

  // These two say what the queue waits for, as the last holder of the lock saw it, so that polling
  // needs no lock. They may be stale, which only delays a transfer until `inspect`.
  enum class Need { nothing, next_slot, other };
  std::atomic<Need> need_{Need::nothing};
  std::atomic<std::uint64_t> next_chunk_{0};

  SpinLock mutex_;  // Guards the members below.
  Ring ring_;
  Transfer* first_ = nullptr;
  Transfer* last_ = nullptr;
  Cursor cursor_;
  // The chunks whose copy has begun. The ring counts those whose copy has ended.
  std::uint64_t started_ = 0;
  int unread_ = 0;  // The number of unread direct payloads, when it was last looked at.
  std::optional<Clock::time_point> stalled_since_;
  Clock::time_point watched_at_;
  /// For each slot, the CopyStream's ticket for its copy, or 0 if the device has no copy to make.
  std::uint64_t tickets_[Ring::slots] = {};
};

}  // namespace transduct::detail::comm
