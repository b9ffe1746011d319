// Between hosts, a large message is read from the user's array until its send has ended.
#include <algorithm>

#include "job.hpp"

namespace {

constexpr std::size_t network_chunk = comm::Segment::network_chunk_bytes;

/// Stops rank 1 by a signal, so that the socket fills, and has rank 0 send it `bytes` and give up.
/// Rank 0 then makes its array unreadable, and lets rank 1 go on. A later read of the array would
/// crash.
void protect_after_giving_up(std::size_t bytes, bool by_abort) {
  const Job job(2, Transport::tcp);
  job.fork_each(2, [&](int rank) {
    comm::Roster roster = job.meet(rank);
    if (rank == 0 && !by_abort) roster.settings.timeout = is_slow_build ? 2s : 1s;
    const Communicator comm =
        comm::CommunicatorAccess::make(comm::Engine::create(std::move(roster)), nullptr);
    if (rank == 1) {
      send_int(comm, getpid(), 0);
      job.await_stage(1);
      std::this_thread::sleep_for(100ms);  // The rest of the chunks arrive meanwhile.
      return job.advance_stage();
    }
    const pid_t peer = recv_int(comm, 1);
    shrink_send_buffers();
    kill(peer, SIGSTOP);
    std::this_thread::sleep_for(50ms);
    void* const data = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const Stream stream(Device::cpu());
    comm.send(data, bytes, DType::uint8, 1, stream);
    if (by_abort) {
      std::this_thread::sleep_for(50ms);
      comm.abort();
    }
    stream.record().synchronize();
    EXPECT_TRUE(fails_saying({by_abort ? "aborted" : "timed out"}, [&] { comm.check(); }));
    mprotect(data, bytes, PROT_NONE);
    job.advance_stage();
    kill(peer, SIGCONT);
    job.await_stage(2);
    comm.abort();
  });
}

}  // namespace

TEST(DirectSend, AnArrayMayBeOverwrittenOnceItsSendHasReturned) {
  Job(2, Transport::tcp).run([](const Communicator& comm) {
    constexpr std::size_t shortest = comm::DirectPayloads::shortest;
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

TEST(DirectSend, BothRanksMaySendFirstWhatFitsTheRing) {
  Job(2, Transport::tcp).run([](const Communicator& comm) {
    const int peer = 1 - comm.rank();
    Bytes data = noise(comm::Ring::slots * network_chunk, comm.rank());
    comm.send(data.data(), data.size(), DType::uint8, peer);
    comm.recv(data.data(), data.size(), DType::uint8, peer);
    EXPECT_TRUE(data == noise(data.size(), peer));
  });
}

TEST(DirectSend, AnArrayIsNotReadAfterItsSendHasFailed) {
  for (const bool by_abort : {true, false}) protect_after_giving_up(31 * network_chunk, by_abort);
}

TEST(DirectSend, ALongContiguousMessageNeverLiesInItsSendersRing) {
  const Job job(2, Transport::tcp);
  job.fork_each(2, [&](int rank) {
    Bytes data = noise(40 * network_chunk);
    if (rank == 1) {
      const Bytes expected = std::exchange(data, Bytes(data.size()));
      job.join(1).recv(data.data(), data.size(), DType::uint8, 0);
      EXPECT_TRUE(data == expected);
      return job.advance_stage();
    }
    comm::Connector connector(job.meet(0));
    comm::Channel& channel = connector.channel_to(1);
    comm::Transfer send({true, reinterpret_cast<std::byte*>(data.data()), data.size(),
                         static_cast<comm::Element>(DType::uint8), 1, 0, nullptr, nullptr});
    send.reached = true;
    for (channel.outgoing.push(send); !send.done;) channel.outgoing.advance();
    job.await_stage(1);
    const comm::Ring ring = channel.segment.ring(0, 1);
    for (std::uint64_t chunk = 0; chunk < comm::Ring::slots; ++chunk) {
      const std::byte* payload = ring.memory() + ring.offset_of_payload(chunk, network_chunk);
      EXPECT_EQ(std::count(payload, payload + network_chunk, std::byte{0}), network_chunk);
    }
  });
}
