#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/device/accelerator.hpp"

namespace transduct::detail::comm {

/// Holds a user's stream for one transfer. The stream writes `reached` and waits for `opened`.
/// Serial numbers only grow, so a stream that comes late still passes a gate that is in use again.
struct Gate {
  struct Words {
    std::atomic<std::uint64_t> reached;
    std::atomic<std::uint64_t> opened;
  };

  Words* words = nullptr;
  std::uint64_t serial = 0;

  explicit operator bool() const { return words != nullptr; }
  bool is_reached() const { return words->reached.load() >= serial; }
};

/// The host's view of one device, shared by all communicators: gates for the users' streams, and
/// copies whose end shows in a pinned counter. Streams may touch its memory at any later time, so
/// it must live as long as they do.
class Copier {
 public:
  static constexpr std::size_t most_gates = 65536;

  explicit Copier(std::unique_ptr<Accelerator> accelerator);

  /// The copier of a CUDA device, made on first use and never destroyed.
  static Copier& of(Device device);

  Accelerator& accelerator() const { return *accelerator_; }

  /// Queues a copy and returns its ticket, which is not 0.
  std::uint64_t start(const Copy& copy);
  bool has_copied(std::uint64_t ticket) const { return pinned_->copied.load() >= ticket; }
  /// Waits for the copies started so far, but only briefly: the device may have failed.
  void settle();

  /// Throws if too many transfers are queued.
  Gate take_gate();
  /// Queues the write by which `stream` says that it has reached the gate.
  void arrive(const Stream& stream, Gate gate);
  /// Makes the later work of `stream` wait until the gate is opened.
  void hold(const Stream& stream, Gate gate);
  /// Lets the streams that it holds go on, and takes the gate back.
  void open(Gate gate);
  /// Takes back a gate that no stream was given.
  void put_back(Gate gate);

 private:
  static constexpr std::size_t page_bytes = 4096;  // Memory is pinned in whole pages.
  struct alignas(page_bytes) Pinned {
    Gate::Words gates[most_gates];
    std::atomic<std::uint64_t> copied;
  };

  std::byte* on_device(const void* word) const;

  std::unique_ptr<Accelerator> accelerator_;
  std::unique_ptr<Pinned> pinned_ = std::make_unique<Pinned>();
  std::byte* pinned_on_device_;

  std::mutex copy_mutex_;
  std::uint64_t tickets_ = 0;

  std::mutex gate_mutex_;
  std::uint64_t serials_ = 0;
  std::vector<Gate::Words*> free_;
  std::vector<Gate> unreached_;  // Opened early by a failure; their streams will still write.
};

}  // namespace transduct::detail::comm
