// The stream of records on a socket between hosts. Rank 1 writes its records by hand.
#include <array>

#include "comm/tcp/record.hpp"
#include "job.hpp"

namespace {

using RecordKind = comm::RecordHead::Kind;

/// Returns the record of a message of one chunk.
std::string record_of(const Bytes& data) {
  const comm::Header header{.count = data.size(),
                            .bytes = static_cast<std::uint32_t>(data.size()),
                            .element = static_cast<comm::Element>(DType::uint8),
                            .first = 1};
  return comm::bytes_of(comm::RecordHead{.header = header, .kind = RecordKind::chunk})
      .append(data.begin(), data.end());
}

/// Rank 1 opens a channel, writes `stream` in pieces of random lengths up to `longest_piece`, and
/// closes its socket. Meanwhile rank 0 runs `read`, or does so afterwards if `longest_piece` is 0.
void feed(const std::string& stream, std::size_t longest_piece,
          const std::function<void(const Communicator&)>& read) {
  const Job job(2, Transport::tcp);
  job.fork_each(2, [&](int rank) {
    if (rank == 0) {
      const Communicator comm = job.join(0);
      job.await_stage(longest_piece == 0 ? 2 : 1);
      return read(comm);
    }
    const comm::Roster roster = job.meet(1);
    const comm::Member& peer = roster.members[0];
    const comm::Deadline deadline(30s);
    const comm::Descriptor socket =
        comm::connect_to(comm::Address::tcp(peer.ip, static_cast<int>(peer.port)), deadline);
    const comm::Handshake handshake{roster.members[1].id, peer.id, 0, 1};
    comm::send_frame(socket, comm::FrameKind::open, comm::bytes_of(handshake), deadline, job.token);
    comm::Frame::answer_of(0, socket, deadline);
    job.advance_stage();
    std::minstd_rand random(longest_piece + 1);
    for (std::size_t at = 0; at < stream.size() && comm::wait_for(socket, POLLOUT, deadline);) {
      const std::size_t piece = longest_piece == 0 ? stream.size() : 1 + random() % longest_piece;
      const ssize_t count =
          send(socket.get(), &stream[at], std::min(piece, stream.size() - at), MSG_NOSIGNAL);
      if (count < 0) break;
      at += count;
      std::this_thread::sleep_for(50us);
    }
    // Rank 0 ends its own stream once it has read all of ours, or has given up.
    shutdown(socket.get(), SHUT_WR);
    EXPECT_TRUE(comm::wait_for(socket, POLLRDHUP, deadline));
    job.advance_stage();
  });
}

void expect_message(const Communicator& comm, const Bytes& expected) {
  Bytes data(expected.size());
  comm.recv(data.data(), data.size(), DType::uint8, 1);
  EXPECT_TRUE(data == expected) << expected.size();
}

}  // namespace

TEST(Tcp, RecordsMayBeCutAnywhereAndThePeersReasonComesAfterThem) {
  for (const std::size_t longest_piece : {0, 7, 100, 20'000}) {
    std::vector<Bytes> messages;
    std::string stream;
    for (const std::size_t bytes : {1, 0, 32, 33, 0, 500, 8'144, 8'192, 8'193, 131'072, 5}) {
      if (longest_piece != 0 && bytes > 100 * longest_piece) continue;
      stream += record_of(messages.emplace_back(noise(bytes, bytes)));
      if (bytes % 2 == 1) stream += comm::bytes_of(comm::RecordHead{});
    }
    stream += comm::bytes_of(
        comm::RecordHead{.kind = RecordKind::last, .why = comm::CloseReason::aborted});
    feed(stream, longest_piece, [&](const Communicator& comm) {
      for (const Bytes& message : messages) expect_message(comm, message);
      EXPECT_TRUE(fails_saying({"rank 1 has aborted"}, [&] { recv_int(comm, 1); }));
    });
  }
}

TEST(Tcp, AStreamThatEndsInARecordGivesOnlyTheWholeOnes) {
  const Bytes message = noise(100);
  for (const std::size_t kept : {0, 1, 47, 48, 49, 147}) {
    feed(record_of(message) + record_of(message).substr(0, kept), 0, [&](const Communicator& comm) {
      expect_message(comm, message);
      EXPECT_TRUE(fails_saying({"rank 1 has died"}, [&] { expect_message(comm, message); }));
    });
  }
}

TEST(Tcp, ACorruptRecordIsAnError) {
  constexpr std::uint32_t too_long = comm::Segment::network_chunk_bytes + 1;
  std::string overrun;
  for (std::uint64_t chunk = 0; chunk <= comm::Ring::slots; ++chunk) overrun += record_of({});
  const std::array streams{
      comm::bytes_of(comm::RecordHead{.header = {.bytes = too_long}, .kind = RecordKind::chunk}),
      comm::bytes_of(comm::RecordHead{.header = {.bytes = 1}}),
      comm::bytes_of(comm::RecordHead{.kind = RecordKind::last}),
      comm::bytes_of(comm::RecordHead{.ack = {1, 0}}),
      comm::bytes_of(comm::RecordHead{.ack = {0, 1}}),
      std::string(sizeof(comm::RecordHead), 'x'),
      overrun};
  for (const std::string& stream : streams) {
    feed(stream, 0, [](const Communicator& comm) {
      EXPECT_TRUE(fails_saying({"rank 1", "corrupt"}, [&] { recv_int(comm, 1); }));
    });
  }
}

TEST(Tcp, AnAbortBehindABacklogIsNotTakenForADeath) {
  const Job job(2, Transport::tcp);
  job.run([&](const Communicator& comm) {
    const Bytes message = noise(comm::DirectPayloads::shortest - 1);
    if (comm.rank() == 0) {
      send_int(comm, getpid(), 1);
      job.await_stage(1);
      for (std::uint64_t i = 0; i < comm::Ring::slots; ++i) expect_message(comm, message);
      EXPECT_TRUE(fails_saying({"rank 1 has aborted"}, [&] { recv_int(comm, 1); }));
      return;
    }
    const pid_t peer = recv_int(comm, 0);
    shrink_send_buffers();
    kill(peer, SIGSTOP);
    for (std::uint64_t i = 0; i < comm::Ring::slots; ++i) {
      comm.send(message.data(), message.size(), DType::uint8, 0);
    }
    const std::jthread waker([&] {
      std::this_thread::sleep_for(20ms);
      kill(peer, SIGCONT);
    });
    comm.abort();
    job.advance_stage();
  });
}
