// Send and receive beside Open MPI's shared-memory transport: ping-pong between two ranks, or an
// all-pairs exchange among more. docs/benchmarks/communication.md has the commands.
#include <mpi.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <fstream>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "transduct/transduct.hpp"

using namespace transduct;

namespace {

constexpr int rounds = 15;

/// Does a number of round trips.
using Trips = std::function<void(int)>;

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// The sorted one-way times of each contender. They take turns, so that noise hits all alike.
std::vector<std::vector<double>> race(const std::vector<Trips>& contenders, int trips) {
  std::vector<std::vector<double>> times(contenders.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      contenders[i](round == 0 ? trips : trips / 10);
      times[i].push_back(seconds_of([&] { contenders[i](trips); }) / trips / 2);
    }
  }
  for (auto& own : times) std::sort(own.begin(), own.end());
  return times;
}

/// Gives the calling thread, and those that it starts, the rank-th of the cores allowed.
void take_core(int rank) {
  cpu_set_t allowed, own;
  sched_getaffinity(0, sizeof allowed, &allowed);
  CPU_ZERO(&own);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &allowed)) continue;
    if (rank == 0) CPU_SET(core, &own);
    --rank;
  }
  sched_setaffinity(0, sizeof own, &own);
}

void ping_pong(const Communicator& comm, std::size_t bytes) {
  const int peer = 1 - comm.rank(), count = static_cast<int>(bytes);
  const std::vector<char> sent(bytes, 1);
  std::vector<char> received(bytes);
  const Stream worker(Device::cpu());
  const auto trips_of = [&](const auto& send, const auto& recv, const Stream& stream) -> Trips {
    return [=](int trips) {
      for (int trip = 0; trip < trips; ++trip) {
        if (peer == 0) recv();
        send();
        if (peer == 1) recv();
      }
      stream.synchronize();
    };
  };
  const auto ours = [&](const Stream& stream) {
    return trips_of([&, stream] { comm.send(sent.data(), bytes, DType::uint8, peer, stream); },
                    [&, stream] { comm.recv(received.data(), bytes, DType::uint8, peer, stream); },
                    stream);
  };
  const Trips theirs = trips_of(
      [&] { MPI_Send(sent.data(), count, MPI_BYTE, peer, 0, MPI_COMM_WORLD); },
      [&] {
        MPI_Recv(received.data(), count, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      },
      Stream());
  const Trips copy = [&](int trips) {
    for (int way = 0; way < 2 * trips; ++way) {
      std::memcpy(received.data(), sent.data(), bytes);
      asm volatile("" ::: "memory");
    }
  };
  const int trips = static_cast<int>(std::clamp<std::size_t>((30 << 20) / bytes, 1, 5000));
  const auto times = race({theirs, ours(Stream()), ours(worker), copy}, trips);
  if (comm.rank() != 0) return;
  const char* names[] = {"Open MPI", "transduct", "transduct, stream", "memcpy on one core"};
  for (std::size_t i = 0; i < times.size() - (bytes < 4096 ? 1 : 0); ++i) {
    const double median = times[i][rounds / 2];
    std::printf("| %9zu | %-18s | %9.2f | %9.2f to %9.2f | %5.2f | %5.2f |\n", bytes, names[i],
                median * 1e6, times[i].front() * 1e6, times[i].back() * 1e6,
                static_cast<double>(bytes) / median / 1e9, times[0][rounds / 2] / median);
  }
}

void all_pairs(const Communicator& comm, std::size_t bytes) {
  const int size = comm.size(), count = static_cast<int>(bytes);
  const std::vector<char> sent(bytes, 1);
  std::vector<char> received(size * bytes);
  const Trips theirs = [&](int trips) {
    std::vector<MPI_Request> requests(2 * size, MPI_REQUEST_NULL);
    for (int exchange = 0; exchange < 2 * trips; ++exchange) {
      for (int peer = 0; peer < size; ++peer) {
        if (peer == comm.rank()) continue;
        MPI_Irecv(&received[peer * bytes], count, MPI_BYTE, peer, 0, MPI_COMM_WORLD,
                  &requests[peer]);
        MPI_Isend(sent.data(), count, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests[size + peer]);
      }
      MPI_Waitall(2 * size, requests.data(), MPI_STATUSES_IGNORE);
    }
  };
  const Trips ours = [&](int trips) {
    Communicator::Group group(comm);
    for (int exchange = 0; exchange < 2 * trips; ++exchange) {
      for (int peer = 0; peer < size; ++peer) {
        if (peer == comm.rank()) continue;
        group.recv(&received[peer * bytes], bytes, DType::uint8, peer);
        group.send(sent.data(), bytes, DType::uint8, peer);
      }
      group.submit();
    }
  };
  const auto times = race({theirs, ours}, bytes > 4096 ? 3 : 200);
  if (comm.rank() != 0) return;
  std::printf("All pairs of %d ranks, %zu bytes each: %.0f us (%.0f to %.0f), Open MPI %.0f us\n",
              size, bytes, times[1][rounds / 2] * 1e6, times[1].front() * 1e6,
              times[1].back() * 1e6, times[0][rounds / 2] * 1e6);
}

/// The shared memory that this process has mapped for its channels.
std::size_t staging_kib() {
  std::ifstream maps("/proc/self/maps");
  std::size_t bytes = 0;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:transduct") == std::string::npos) continue;
    bytes +=
        std::stoul(line.substr(line.find('-') + 1), nullptr, 16) - std::stoul(line, nullptr, 16);
  }
  return bytes >> 10;
}

double cpu_seconds() {
  timespec used{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
  return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) / 1e9;
}

void wait_a_second(const Communicator& comm) {
  char byte = 0;
  if (comm.rank() == 1) {
    std::this_thread::sleep_for(std::chrono::seconds(1));
    return comm.send(&byte, 1, DType::uint8, 0);
  }
  const double before = cpu_seconds();
  const double waited = seconds_of([&] { comm.recv(&byte, 1, DType::uint8, 1); });
  std::printf("A wait of %.2f s took %.2f %% of a core\n", waited,
              100 * (cpu_seconds() - before) / waited);
}

void two_ranks(const Communicator& comm) {
  take_core(comm.rank());
  if (comm.rank() == 0) {
    std::printf("| bytes | | one way, us | range | GB/s | speed against Open MPI |\n");
  }
  ping_pong(comm, 8);
  const std::size_t at_first = staging_kib();
  for (const std::size_t bytes : {4 << 10, 64 << 10, 1 << 20, 64 << 20}) ping_pong(comm, bytes);
  if (comm.rank() == 0) {
    std::printf("Staging: %zu KiB after 8 bytes, %zu KiB after 64 MiB\n", at_first, staging_kib());
  }
  wait_a_second(comm);
}

}  // namespace

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  const Communicator comm = Communicator::from_environment();
  std::ifstream processor("/proc/cpuinfo");
  std::string line;
  while (std::getline(processor, line) && !line.starts_with("model name")) {
  }
  if (comm.rank() == 0) std::printf("%s\n", line.c_str());
  if (comm.size() == 2) {
    two_ranks(comm);
  } else {
    for (const std::size_t bytes : {8, 1 << 20}) all_pairs(comm, bytes);
  }
  MPI_Finalize();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
