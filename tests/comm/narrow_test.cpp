// Narrow chunks, which the sends of a large exchange use, share a few of a ring's buffers.
#include <deque>
#include <set>

#include "job.hpp"

TEST(NarrowChunks, NoTwoChunksInARingShareABuffer) {
  constexpr std::size_t bytes = 256;
  const comm::Segment segment = comm::Segment::create(bytes);
  comm::Ring writer = segment.ring(0, 1), reader = segment.ring(0, 1);
  std::minstd_rand random(1);
  std::deque<std::size_t> in_use;
  std::size_t most_in_use = 0;
  for (int message = 0; message < 2000; ++message) {
    const bool narrow = random() % 2 == 0;
    for (unsigned chunks = 1 + random() % 70; chunks > 0; --chunks) {
      while (!writer.has_room(writer.passed(), narrow) || (!in_use.empty() && random() % 8 == 0)) {
        ASSERT_FALSE(in_use.empty());
        in_use.pop_front();
        reader.release();
      }
      in_use.push_back(writer.offset_of_payload(writer.passed(), bytes, narrow));
      writer.publish();
      ASSERT_EQ(std::set(in_use.begin(), in_use.end()).size(), in_use.size());
      most_in_use = std::max(most_in_use, in_use.size());
    }
  }
  EXPECT_EQ(most_in_use, comm::Ring::slots);
}

TEST(NarrowChunks, ExchangesAlternateWithLoneMessages) {
  constexpr int ranks = 5;
  Job(ranks).run([](const Communicator& comm) {
    const int rank = comm.rank(), next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    const Stream worker(Device::cpu());
    std::minstd_rand random(1);
    for (int round = 0; round < 12; ++round) {
      const std::size_t bytes = 16'384 + random() % 600'000, lone_bytes = random() % 100'000;
      const Stream stream = round % 2 == 0 ? Stream() : worker;
      const Bytes own = noise(bytes, round + rank), lone = noise(lone_bytes, rank);
      std::vector<Bytes> received(ranks, Bytes(bytes));
      Bytes received_lone(lone_bytes);
      // The lone message is still in its ring when the exchange begins.
      comm.send(lone.data(), lone_bytes, DType::uint8, next, stream);
      Communicator::Group group(comm);
      group.recv(received_lone.data(), lone_bytes, DType::uint8, previous, stream);
      for (int peer = 0; peer < ranks; ++peer) {
        group.send(own.data(), bytes, DType::uint8, peer, stream);
        group.recv(received[peer].data(), bytes, DType::uint8, peer, stream);
      }
      group.submit();
      stream.synchronize();
      ASSERT_TRUE(received_lone == noise(lone_bytes, previous));
      for (int peer = 0; peer < ranks; ++peer) {
        ASSERT_TRUE(received[peer] == noise(bytes, round + peer));
      }
    }
  });
}
