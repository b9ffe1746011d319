// A communicator that has been closed holds nothing, even while the object lives.
#include <filesystem>
#include <fstream>
#include <future>

#include "job.hpp"

namespace {

long entries_in(const char* folder) {
  const std::filesystem::directory_iterator entries(folder);
  return std::distance(begin(entries), end(entries));
}

long shared_mappings() {
  std::ifstream maps("/proc/self/maps");
  long count = 0;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:transduct") != std::string::npos) ++count;
  }
  return count;
}

void greet(const Job& job, const Communicator& comm) {
  send_int(comm, comm.rank(), 1 - comm.rank());
  EXPECT_EQ(recv_int(comm, 1 - comm.rank()), 1 - comm.rank());
  job.advance_stage();
  job.await_stage(2);
}

/// Runs `close` on two ranks that have talked, each with an idle stream, and checks that the
/// process then holds what it held before they met.
void expect_nothing_left(
    Transport transport,
    const std::function<void(const Job&, const Communicator&, const Stream&)>& close) {
  const Job first(2, transport), job(2, transport);
  job.fork_each(2, [&](int rank) {
    greet(first, first.join(rank));  // UCX keeps a few descriptors once it is loaded.
    const Stream stream(Device::cpu());
    const long descriptors = entries_in("/proc/self/fd");
    const long threads = entries_in("/proc/self/task");
    const Communicator comm = job.join(rank);
    greet(job, comm);
    EXPECT_GT(shared_mappings(), 0);
    close(job, comm, stream);
    EXPECT_EQ(entries_in("/proc/self/fd"), descriptors);
    EXPECT_EQ(shared_mappings(), 0);
    // The system lists a thread for a moment after it has been joined.
    const comm::Deadline deadline(comm::Seconds(10));
    while (entries_in("/proc/self/task") > threads && !deadline.passed()) std::this_thread::yield();
    EXPECT_LE(entries_in("/proc/self/task"), threads);
    EXPECT_EQ(comm.rank(), rank);
    EXPECT_TRUE(fails_saying({"the communicator"}, [&] { send_int(comm, 0, 1 - rank); }));
    comm.close();
    comm.abort();
  });
}

}  // namespace

class Closing : public OnEveryTransport {};
INSTANTIATE_TEST_SUITE_P(, Closing, Closing::transports({Transport::host}), Closing::name);

TEST_P(Closing, FreesEverythingWhileAGroupRefersToIt) {
  std::optional<Communicator::Group> group;
  int value = 0;
  expect_nothing_left(GetParam(), [&](const Job&, const Communicator& comm, const Stream&) {
    group.emplace(comm);
    group->send(&value, 1, DType::int32, 1 - comm.rank());
    comm.close();
    EXPECT_TRUE(fails_saying({"closed"}, [&] { group->submit(); }));
  });
}

TEST_P(Closing, FreesEverythingWhenItReportsAFailure) {
  expect_nothing_left(GetParam(), [](const Job&, const Communicator& comm, const Stream& stream) {
    int values[2] = {};
    comm.send(values, 1, DType::int32, 1 - comm.rank());
    comm.recv(values, 2, DType::int32, 1 - comm.rank(), stream);
    EXPECT_TRUE(fails_saying({"mismatch"}, [&] { comm.close(); }));
  });
}

TEST_P(Closing, FreesEverythingUnderTheCallsOfOtherThreads) {
  expect_nothing_left(GetParam(), [](const Job&, const Communicator& comm, const Stream&) {
    const auto receive = [&] {
      EXPECT_TRUE(fails_saying({"closed"}, [&] { recv_int(comm, 1 - comm.rank()); }));
    };
    const std::jthread receivers[] = {std::jthread(receive), std::jthread(receive)};
    std::this_thread::sleep_for(20ms);
    const std::jthread other_closer([&] { comm.close(); });
    comm.close();
  });
}

TEST_P(Closing, FreesEverythingBeforeAStreamReachesItsAbortedTransfer) {
  std::promise<void> go_on;
  expect_nothing_left(GetParam(),
                      [&](const Job& job, const Communicator& comm, const Stream& stream) {
                        int value = 0;
                        stream.launch([&] { go_on.get_future().wait(); });
                        comm.recv(&value, 1, DType::int32, 1 - comm.rank(), stream);
                        job.advance_stage();
                        job.await_stage(4);
                        comm.abort();
                        EXPECT_EQ(shared_mappings(), 0);
                        go_on.set_value();
                        EXPECT_TRUE(fails_saying({"aborted"}, [&] { stream.synchronize(); }));
                      });
}

TEST(Destroying, LogsAFailureThatNobodyHasSeen) {
  const Job job(2);
  job.fork_each(2, [&](int rank) {
    const Stream stream(Device::cpu());
    int values[2] = {};
    testing::internal::CaptureStderr();
    {
      const Communicator comm = job.join(rank);
      comm.send(values, 1, DType::int32, 1 - rank);
      comm.recv(values, 2, DType::int32, 1 - rank, stream);
    }
    EXPECT_NE(testing::internal::GetCapturedStderr().find("1 int32"), std::string::npos);
  });
}

TEST(ClosingOnADevice, FreesTheStagingButNeverWaitsForAnotherCommunicator) {
  const Job first(2, Transport::device), second(2, Transport::device);
  first.fork_each(2, [&](int rank) {
    const Communicator closed = first.join(rank), busy = second.join(rank);
    greet(first, closed);
    greet(second, busy);
    const Stream stream(Device::cpu());
    int value = 0;
    if (rank == 0) busy.recv(&value, 1, DType::int32, 1, stream);
    if (rank == 1) first.await_stage(3);
    closed.close();
    first.advance_stage();
    if (rank == 1) {
      EXPECT_LE(EmulatedDevice::mappings(), 3U);  // Two of `busy`, and one that rank 0 may map.
      send_int(busy, 7, 0);
    }
    stream.synchronize();
    EXPECT_EQ(value, rank == 0 ? 7 : 0);
  });
}
