// Send and receive beside Open MPI's shared-memory transport: ping-pong between two ranks, or an
// all-pairs exchange among more. The arguments are the sizes in bytes. comm.py runs this program.
#include <mpi.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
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

using Times = std::vector<double>;

/// Each contender's one-way microseconds in each round. They take turns, so noise hits all alike.
std::vector<Times> race(const std::vector<Trips>& contenders, int trips) {
  std::vector<Times> times(contenders.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      contenders[i](round == 0 ? trips : 1 + trips / 10);
      times[i].push_back(1e6 * seconds_of([&] { contenders[i](trips); }) / trips / 2);
    }
  }
  return times;
}

/// Prints one line for comm.py: the size, and then each contender's times.
void print_times(std::size_t bytes, const std::vector<Times>& times) {
  std::printf("times %zu", bytes);
  for (const Times& own : times) {
    std::printf(";");
    for (const double time : own) std::printf(" %.3f", time);
  }
  std::printf("\n");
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
  const int trips = static_cast<int>(std::clamp<std::size_t>((30 << 20) / bytes, 1, 5000));
  const auto times = race({theirs, ours(Stream()), ours(worker)}, trips);
  if (comm.rank() == 0) print_times(bytes, times);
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
  const int trips = static_cast<int>(std::clamp<std::size_t>((2 << 20) / bytes, 2, 400));
  const auto times = race({theirs, ours}, trips);
  if (comm.rank() == 0) print_times(bytes, times);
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
  std::printf("note A wait of one second takes %.1f %% of a core.\n",
              100 * (cpu_seconds() - before) / waited);
}

}  // namespace

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  const Communicator comm = Communicator::from_environment();
  const bool is_pair = comm.size() == 2;
  if (is_pair) take_core(comm.rank());
  for (int i = 1; i < argc; ++i) (is_pair ? ping_pong : all_pairs)(comm, std::stoul(argv[i]));
  if (is_pair) {
    if (comm.rank() == 0)
      std::printf("note A rank maps %zu KiB for its one peer.\n", staging_kib());
    wait_a_second(comm);
  }
  MPI_Finalize();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
