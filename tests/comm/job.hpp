// Jobs of real processes. The test's own process starts no thread, so that it can always fork.
#pragma once

#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>
#include <random>
#include <thread>

#include "comm/engine.hpp"
#include "emulated_device.hpp"
#include "expect_error.hpp"

using namespace transduct;
namespace comm = transduct::detail::comm;
using namespace std::chrono_literals;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool is_slow_build = true;
#else
inline constexpr bool is_slow_build = false;
#endif

enum class Transport {
  host,
  device,          ///< Emulated, with shared device staging.
  device_to_host,  ///< Rank 0 has an emulated device, and the others host memory.
  tcp,             ///< Over loopback, between ranks that claim different hosts.
  ucx,             ///< The same, with UCX.
};

class Job {
 public:
  explicit Job(int size, Transport transport = Transport::host, double timeout = 30)
      : size(size), transport(transport), timeout(timeout) {
    static int jobs = 0;
    rendezvous = "/tmp/transduct-test-" + std::to_string(getpid()) + '-' + std::to_string(++jobs);
    if (spans_hosts()) use_loopback();
  }
  Job(const Job&) = delete;
  ~Job() { munmap(stage_, sizeof *stage_); }

  bool spans_hosts() const { return transport == Transport::tcp || transport == Transport::ucx; }

  void use_loopback() {
    const comm::Descriptor spare = comm::listen_at(comm::Address::tcp("127.0.0.1", 0), "a port");
    rendezvous = "tcp://127.0.0.1:" + std::to_string(comm::Address::of(spare).port());
    token = "secret";
  }

  bool has_device(int rank) const {
    return transport == Transport::device || (transport == Transport::device_to_host && rank == 0);
  }

  comm::Settings settings(int rank) const {
    return {rank, size, "", token, comm::Seconds(timeout), has_device(rank)};
  }

  comm::Roster meet(int rank) const {
    if (spans_hosts()) setenv("TRANSDUCT_HOST_ID", std::to_string(rank).c_str(), 1);
    setenv("UCX_NET_DEVICES", transport == Transport::ucx ? "lo" : "", 1);
    return comm::meet(settings(rank), rendezvous);
  }

  comm::DeviceContext* device(int rank) const {
    return has_device(rank) ? &EmulatedDevice::device_context() : nullptr;
  }

  Communicator join(int rank) const {
    return comm::CommunicatorAccess::make(comm::Engine::create(meet(rank)), device(rank));
  }

  /// Runs `body(0)` to `body(count - 1)` in a process each, whose expectations count as the test's.
  /// A process may end by SIGKILL only if it is among the `victims`, one bit each.
  void fork_each(int count, const std::function<void(int)>& body, unsigned victims = 0) const {
    std::fflush(nullptr);
    std::vector<pid_t> children;
    for (int index = 0; index < count; ++index) {
      children.push_back(fork());
      if (children.back() != 0) continue;
      constexpr unsigned hang_seconds = 120;  // A process that hangs is ended, and fails the test.
      alarm(hang_seconds);
      try {
        body(index);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "process " << index << " threw: " << error.what();
      }
      std::fflush(nullptr);
      _exit(testing::Test::HasFailure() ? 1 : 0);
    }
    for (int index = 0; index < count; ++index) {
      int status = -1;
      waitpid(children[index], &status, 0);
      EXPECT_EQ(status, (victims >> index & 1) != 0 ? SIGKILL : 0) << "process " << index;
    }
  }

  void run(const std::function<void(const Communicator&)>& body, unsigned victims = 0) const {
    fork_each(size, [&](int rank) { body(join(rank)); }, victims);
  }

  /// The stage is a counter that all the job's processes share. It orders them without using
  /// what is under test.
  void advance_stage() const { ++*stage_; }
  void await_stage(int stage) const {
    while (*stage_ < stage) std::this_thread::sleep_for(1ms);
  }

  int size;
  Transport transport;
  double timeout;
  std::string rendezvous;
  std::string token;

 private:
  std::atomic<int>* stage_ = static_cast<std::atomic<int>*>(
      mmap(nullptr, sizeof *stage_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
};

using Bytes = std::vector<unsigned char>;

/// Bytes with a long, odd period, so that a misplaced chunk shows.
inline Bytes noise(std::size_t count, unsigned seed = 1) {
  constexpr std::size_t period = 10007;
  std::minstd_rand random(seed + 1);
  Bytes bytes(count);
  for (std::size_t at = 0; at < std::min(count, period); ++at) bytes[at] = random() >> 8;
  for (std::size_t at = period; at < count; at += period) {
    std::memcpy(&bytes[at], bytes.data(), std::min(period, count - at));
  }
  return bytes;
}

inline int recv_int(const Communicator& communicator, int source) {
  int value = -1;
  communicator.recv(&value, 1, DType::int32, source);
  return value;
}

inline void send_int(const Communicator& communicator, int value, int dest) {
  communicator.send(&value, 1, DType::int32, dest);
}

inline testing::AssertionResult fails_saying(std::initializer_list<const char*> words,
                                             const std::function<void()>& call) {
  return fails_with(ErrorCode::runtime, words, call);
}

/// Gives this process's open sockets small send buffers, so that a record takes many writes, and a
/// socket to a stopped peer is soon full.
inline void shrink_send_buffers() {
  constexpr int bytes = 64 << 10, most_descriptors = 256;
  for (int descriptor = 3; descriptor < most_descriptors; ++descriptor) {
    setsockopt(descriptor, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
  }
}

/// The fixture of what must hold on every transport.
class OnEveryTransport : public testing::TestWithParam<Transport> {
 public:
  /// Returns `all`, and the transports between hosts that this build has.
  static auto transports(std::vector<Transport> all = {Transport::host, Transport::device,
                                                       Transport::device_to_host}) {
    all.push_back(Transport::tcp);
    if (TRANSDUCT_HAS_UCX) all.push_back(Transport::ucx);
    return testing::ValuesIn(all);
  }
  static std::string name(const testing::TestParamInfo<Transport>& info) {
    return std::array{"host", "device", "device_to_host", "tcp",
                      "ucx"}[static_cast<int>(info.param)];
  }
};
