// Between hosts, a large message is read from the user's array until its send has ended.
#include "job.hpp"

namespace {

constexpr std::size_t network_chunk = comm::Segment::network_chunk_bytes;

class ZeroCopy : public testing::Test {
  void SetUp() override {
    if (!TRANSDUCT_HAS_UCX) GTEST_SKIP() << "built without UCX";
  }
};

struct CtrlC {};

/// Stops rank 1 by a signal, so that the sockets fill, and interrupts rank 0's send of `bytes`.
/// Rank 0 then overwrites its array and lets rank 1 go on, which must not receive the new bytes.
void overwrite_after_an_interruption(std::size_t bytes) {
  const Job job(2, Transport::ucx);
  job.run([&](const Communicator& comm) {
    Bytes data(bytes, comm.rank() == 0 ? 1 : 0);
    if (comm.rank() == 1) {
      send_int(comm, getpid(), 0);
      job.await_stage(1);
      std::this_thread::sleep_for(100ms);  // The proxy takes in whatever is still being sent.
      try {
        comm.recv(data.data(), bytes, DType::uint8, 0);
        EXPECT_TRUE(data == Bytes(bytes, 1));
      } catch (const Error& error) {
        EXPECT_NE(std::string(error.what()).find("rank 0"), std::string::npos);
      }
      EXPECT_EQ(std::memchr(data.data(), 2, bytes), nullptr);
      return job.advance_stage();
    }
    const pid_t peer = recv_int(comm, 1);
    kill(peer, SIGSTOP);
    try {
      const detail::os::InterruptionScope at_first_sleep([] { throw CtrlC(); });
      comm.send(data.data(), bytes, DType::uint8, 1);
    } catch (const CtrlC&) {
      EXPECT_TRUE(fails_saying({"interrupted"}, [&] { send_int(comm, 0, 1); }));
    }
    std::memset(data.data(), 2, bytes);
    kill(peer, SIGCONT);
    job.advance_stage();
    job.await_stage(2);
  });
}

}  // namespace

TEST_F(ZeroCopy, AnArrayMayBeOverwrittenOnceItsSendHasReturned) {
  Job(2, Transport::ucx).run([](const Communicator& comm) {
    constexpr std::size_t shortest = comm::TransferQueue::shortest_zero_copy;
    for (const std::size_t bytes : {shortest - 1, shortest, network_chunk + 1, network_chunk + 33,
                                    32 * network_chunk, 70 * network_chunk + 5000, 8UL}) {
      const Bytes expected = noise(bytes, bytes);
      Bytes data = comm.rank() == 0 ? expected : Bytes(bytes);
      if (comm.rank() == 0) {
        comm.send(data.data(), bytes, DType::uint8, 1);
        std::memset(data.data(), 0, bytes);
      } else {
        comm.recv(data.data(), bytes, DType::uint8, 0);
        EXPECT_TRUE(data == expected) << bytes;
      }
    }
  });
}

TEST_F(ZeroCopy, BothRanksMaySendFirstWhatFitsTheRing) {
  Job(2, Transport::ucx).run([](const Communicator& comm) {
    const int peer = 1 - comm.rank();
    Bytes data = noise(comm::Ring::slots * network_chunk, comm.rank());
    comm.send(data.data(), data.size(), DType::uint8, peer);
    comm.recv(data.data(), data.size(), DType::uint8, peer);
    EXPECT_TRUE(data == noise(data.size(), peer));
  });
}

TEST_F(ZeroCopy, AnArrayIsNotReadAfterItsSendHasFailed) {
  for (const std::size_t chunks : {31, 40}) overwrite_after_an_interruption(chunks * network_chunk);
}
