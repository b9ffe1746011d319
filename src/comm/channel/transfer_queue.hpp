#pragma once

#include <mutex>
#include <optional>

#include "comm/channel/proxy.hpp"
#include "comm/channel/ring.hpp"
#include "comm/channel/transfer.hpp"
#include "comm/status/health.hpp"

namespace transduct::detail::comm {

/// The error of a receive that expects another count, dtype or tag.
std::string describe_mismatch(const Header& sent, const Header& expected);

/// The channel protocol, for one direction: a queue of transfers in the order of their calls, and
/// the ring that the first moves through, chunk by chunk. It never waits for the peer and has no
/// thread, and it never calls a device's driver; whoever wants a transfer done calls `advance`
/// until it is.
class alignas(cache_line_pair) TransferQueue {
 public:
  struct Ends {
    int rank;
    int peer;
    Doorbell own_doorbell;
    Doorbell peer_doorbell;
    Seconds timeout;
    Proxy* proxy = nullptr;  ///< If the peer is on another host.
  };

  /// What the device copies to and from.
  struct DeviceRoute {
    std::byte* staging = nullptr;  ///< A ring's worth of device chunks, if the peer maps it too.
    std::byte* ring = nullptr;     ///< Otherwise the host ring, at its address for the device.
    CopyStream* copy_stream = nullptr;
  };

  /// What a thread that is about to sleep has to know.
  struct Inspection {
    bool moved = false;
    bool needs_polling = false;  ///< It waits for the device, which rings no doorbell.
  };

  static constexpr std::size_t device_chunk_bytes = std::size_t{512} << 10;
  /// A shorter message to another host is copied to the ring, so that its send ends at once.
  static constexpr std::size_t shortest_zero_copy = std::size_t{64} << 10;

  TransferQueue(bool sending, Ring ring, const Ends& ends, Health& health);

  Health& health() const { return health_; }
  std::uint32_t doorbell_bit() const { return own_bit_; }
  bool has_background_work() const { return in_background_.load() > 0; }
  /// Whether it has transfers whose calls have returned.
  bool has_queued_work() const { return queued_.load() > 0; }

  /// Must be called before the first transfer of device memory is pushed.
  void set_route(DeviceRoute route) { route_ = route; }
  CopyStream& copy_stream() const { return *route_.copy_stream; }
  /// What an outgoing queue shares with the proxy, besides the ring.
  ZeroCopyChunks& zero_copy() { return zero_copy_; }

  /// Appends `transfer` to the queue. It does not wait for a thread that is copying.
  void push(Transfer& transfer);

  /// Pushes the transfer of a caller that waits for it, and advances.
  void push_and_advance(Transfer& transfer);
  /// Asks for the next slot's cache line, so that the misses of several queues overlap.
  void prefetch(std::uint64_t message_bytes) const;

  /// Moves at most a ring's worth, unless another thread holds the lock. Returns whether anything
  /// moved.
  bool advance();

  /// Waits for the lock, advances, and breaks the channel off if a transfer has stood still for the
  /// timeout. That starts once an awaited transfer is reached by its stream, or at once if
  /// `count_unreached`.
  Inspection inspect(bool count_unreached = false);

  /// The chunks published so far, and whether the reader has released them all.
  std::uint64_t published();
  bool is_drained();

 private:
  /// How far the first transfer has come.
  struct Cursor {
    // These four are the sender's, even on a mismatch: they say how many chunks to drop.
    std::uint64_t count = 0;
    std::int32_t tag = 0;
    Element element = 0;
    std::uint8_t on_device = 0;

    std::uint64_t offset = 0;
    std::uint64_t total = 0;
    bool ready = false;
    bool begun = false;
    bool mismatched = false;
    bool abandoned = false;  // By the peer.
    bool zero_copy = false;  // The proxy reads the payloads from the user's array.

    Header header() const {
      return {.count = count, .tag = tag, .element = element, .on_device = on_device};
    }
  };

  bool may_move() const;
  bool advance_locked();
  bool move_queue();
  void append(Transfer& oldest, Transfer& newest);
  void adopt_pushed();
  bool move(Transfer& transfer, std::uint64_t limit);
  void begin(const Message& message);
  void start_chunk(const Transfer& transfer);
  void pass_copied_chunks();
  bool proxy_reads_array() const;
  std::uint64_t steps() const;
  Header header_of(const Message& message) const;
  void finish(const std::string& problem = {});
  void abandon(const std::string& problem);
  void watch(bool count_unreached);

  const bool sending_;
  const Ends ends_;
  const std::uint32_t own_bit_;
  const std::uint32_t peer_bit_;
  Health& health_;
  DeviceRoute route_;
  std::atomic<Transfer*> pushed_{nullptr};  // Newest first.
  std::atomic<int> in_background_{0};
  std::atomic<int> queued_{0};

  // What the last holder of the lock saw, so that polling needs no lock. These may be stale, which
  // only delays a transfer until `inspect`.
  enum class Need { nothing, next_slot, other };
  std::atomic<Need> need_{Need::nothing};
  std::atomic<std::uint64_t> next_chunk_{0};

  std::mutex mutex_;  // Guards the rest.
  Ring ring_;
  Transfer* first_ = nullptr;
  Transfer* last_ = nullptr;
  Cursor cursor_;
  std::uint64_t started_ = 0;  // Chunks whose copy has begun; the ring counts those that ended.
  std::optional<Clock::time_point> stalled_since_;
  Clock::time_point watched_at_;
  std::uint64_t tickets_[Ring::slots] = {};
  std::uint64_t completed_ = 0;  // `zero_copy_.completed`, as last read.

  ZeroCopyChunks zero_copy_;  // Not under the mutex.
};

}  // namespace transduct::detail::comm
