// Between hosts, a peer that stops reading leaves a chunk half written to its socket.
#include "job.hpp"

namespace {

constexpr std::size_t more_than_a_ring = 2 * comm::Ring::slots * comm::Segment::network_chunk_bytes;

/// Rank 1 is stopped, so that the send of rank 0 fills the sockets. While rank 0 is stopped in
/// turn, rank 1 sends a message and dies. Rank 0 thus finds both data to read and a connection that
/// has been reset. Rank 2 sends the signals.
void lose_a_peer_behind_a_backlog(Transport transport) {
  const Job job(3, transport);
  const auto send_too_much = [&](const Communicator& comm) {
    send_int(comm, 0, 1);
    recv_int(comm, 1);
    send_int(comm, getpid(), 2);
    const Bytes data(more_than_a_ring);
    job.await_stage(1);
    job.advance_stage();
    EXPECT_TRUE(
        fails_saying({"rank 1"}, [&] { comm.send(data.data(), data.size(), DType::uint8, 1); }));
  };
  const auto answer_and_die = [&](const Communicator& comm) {
    send_int(comm, recv_int(comm, 0), 0);
    send_int(comm, getpid(), 2);
    job.await_stage(3);
    send_int(comm, 0, 0);
    job.advance_stage();
    raise(SIGKILL);
  };
  const auto send_signals = [&](const Communicator& comm) {
    const pid_t sender = recv_int(comm, 0), victim = recv_int(comm, 1);
    kill(victim, SIGSTOP);
    job.advance_stage();
    job.await_stage(2);
    std::this_thread::sleep_for(100ms);
    kill(sender, SIGSTOP);
    std::this_thread::sleep_for(20ms);
    job.advance_stage();
    kill(victim, SIGCONT);
    job.await_stage(4);
    std::this_thread::sleep_for(50ms);
    kill(sender, SIGCONT);
  };
  job.run(
      [&](const Communicator& comm) {
        if (comm.rank() == 0) send_too_much(comm);
        if (comm.rank() == 1) answer_and_die(comm);
        if (comm.rank() == 2) send_signals(comm);
      },
      1U << 1);
}

class Backlog : public OnEveryTransport {};

}  // namespace

INSTANTIATE_TEST_SUITE_P(, Backlog, Backlog::transports({}), Backlog::name);

TEST_P(Backlog, APeerThatDiesInTheMiddleOfAChunkIsNamed) {
  // The connection is reset only if rank 1 dies before its proxy has emptied the socket.
  for (int trial = 0; trial < (is_slow_build ? 1 : 8); ++trial)
    lose_a_peer_behind_a_backlog(GetParam());
}

TEST_P(Backlog, AnArrayIsNotReadAfterItsSendHasBeenInterrupted) {
  struct CtrlC {};
  const Job job(2, GetParam());
  job.run([&](const Communicator& comm) {
    Bytes data(more_than_a_ring, 1);
    if (comm.rank() == 1) {
      send_int(comm, getpid(), 0);
      job.await_stage(1);
      EXPECT_TRUE(
          fails_saying({"rank 0"}, [&] { comm.recv(data.data(), data.size(), DType::uint8, 0); }));
      EXPECT_TRUE(data == Bytes(data.size(), 1));
      return;
    }
    const pid_t peer = recv_int(comm, 1);
    kill(peer, SIGSTOP);
    {
      const detail::os::InterruptionScope at_first_sleep([] { throw CtrlC(); });
      EXPECT_THROW(comm.send(data.data(), data.size(), DType::uint8, 1), CtrlC);
    }
    std::memset(data.data(), 2, data.size());
    kill(peer, SIGCONT);
    job.advance_stage();
  });
}
