// What is sent arrives, in order, on every transport.
#include <algorithm>

#include "job.hpp"

using Delivery = OnEveryTransport;
INSTANTIATE_TEST_SUITE_P(, Delivery, Delivery::transports(), Delivery::name);

namespace {

std::size_t checksum(const unsigned char* data, std::size_t count) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(data), count});
}

/// Returns a size in bytes that is more than the transport's rings hold.
std::size_t large(Transport transport) {
  return (transport == Transport::device ? 17 : transport >= Transport::tcp ? 5 : 1) * 1000003UL;
}

}  // namespace

TEST_P(Delivery, MessagesOfRandomSizeDtypeAndTag) {
  const int messages = (GetParam() == Transport::host ? 100000 : 2000) / (is_slow_build ? 20 : 1);
  Job(2, GetParam()).run([&](const Communicator& comm) {
    const Bytes source = noise(2 << 20);
    Bytes buffer(source.size());
    std::minstd_rand random(7);
    std::uint64_t sum = 0, their_sum = 0;
    for (int i = 0; i < messages; ++i) {
      const auto dtype = static_cast<DType>(random() % 12);
      const std::size_t longest = std::size_t{1} << random() % (i % 100 == 0 ? 21 : 16);
      const std::size_t count = random() % longest / size_of(dtype), bytes = count * size_of(dtype);
      const unsigned char* data = source.data() + random() % 4096;
      const int tag = static_cast<int>(random()) - (1 << 30);
      if (comm.rank() == i / 50 % 2) {
        comm.send(data, count, dtype, 1 - comm.rank(), {}, tag);
        sum = 31 * sum + checksum(data, bytes);
        continue;
      }
      unsigned char* target = buffer.data() + i % 64;
      target[bytes] = 77;
      comm.recv(target, count, dtype, 1 - comm.rank(), {}, tag);
      ASSERT_EQ(std::memcmp(target, data, bytes), 0) << "message " << i;
      ASSERT_EQ(target[bytes], 77);
      sum = 31 * sum + checksum(target, bytes);
    }
    if (comm.rank() == 0) return comm.send(&sum, 1, DType::uint64, 1);
    comm.recv(&their_sum, 1, DType::uint64, 0);
    EXPECT_EQ(sum, their_sum);
  });
}

TEST_P(Delivery, CallsReturnAtOnceAndKeepStreamOrder) {
  const Job job(2, GetParam());
  job.run([&](const Communicator& comm) {
    const Bytes expected = noise(large(GetParam()));
    Bytes data(expected.size()), seen;
    const Stream stream(Device::cpu());
    stream.launch([&] { job.await_stage(2); });
    if (comm.rank() == 0) {
      stream.launch([&] { data = expected; });
      comm.send(data.data(), data.size(), DType::uint8, 1, stream);
      stream.launch([&] { seen = data, std::memset(data.data(), 0, data.size()); });
    } else {
      stream.launch([&] { std::memset(data.data(), 9, data.size()); });
      comm.recv(data.data(), data.size(), DType::uint8, 0, stream);
      stream.launch([&] { seen = data; });
    }
    job.advance_stage();
    stream.synchronize();
    EXPECT_TRUE(seen == expected);
  });
}

TEST_P(Delivery, MessagesMatchInTheOrderOfCallsAcrossStreams) {
  Job(2, GetParam()).run([&](const Communicator& comm) {
    const Stream streams[] = {Stream(Device::cpu()), Stream(Device::cpu()), Stream(Device::cpu())};
    std::vector<int> values(200, -1);
    std::minstd_rand random(comm.rank() + 1);
    streams[0].launch([] { std::this_thread::sleep_for(20ms); });
    for (int i = 0; i < 200; ++i) {
      const Stream stream = i % 50 == 49 ? Stream() : streams[i == 0 ? 0 : random() % 3];
      if (comm.rank() == 0) comm.send(&(values[i] = i), 1, DType::int32, 1, stream);
      if (comm.rank() == 1) comm.recv(&values[i], 1, DType::int32, 0, stream);
    }
    for (const Stream& stream : streams) stream.synchronize();
    for (int i = 0; i < 200; ++i) ASSERT_EQ(values[i], i);
  });
}

TEST_P(Delivery, GroupsExchangeAndSendToOneself) {
  Job(2, GetParam()).run([&](const Communicator& comm) {
    const int rank = comm.rank(), peer = 1 - rank;
    const std::size_t bytes = large(GetParam());
    const Bytes own = noise(bytes, rank), theirs = noise(bytes, peer);
    const Stream one(Device::cpu()), other(Device::cpu());
    for (const auto& [out, in] : {std::pair<Stream, Stream>{}, {one, one}, {other, {}}}) {
      Bytes from_peer(bytes), from_self(bytes);
      Communicator::Group group(comm);
      group.send(own.data(), bytes, DType::uint8, peer, out);
      group.send(own.data(), bytes, DType::uint8, rank, out, 3);
      group.send(nullptr, 0, DType::float16, peer, out);
      group.recv(from_peer.data(), bytes, DType::uint8, peer, in);
      group.recv(from_self.data(), bytes, DType::uint8, rank, in, 3);
      group.recv(nullptr, 0, DType::float16, peer, in);
      group.submit();
      out.synchronize();
      EXPECT_TRUE(from_peer == theirs);
      EXPECT_TRUE(from_self == own);
    }
  });
}

TEST_P(Delivery, AllPairsOpenAtOnce) {
  const int size = GetParam() == Transport::host && !is_slow_build ? 8 : 3;
  Job(size, GetParam()).run([&](const Communicator& comm) {
    const Bytes own = noise(700001, comm.rank());
    std::vector<Bytes> received(size, Bytes(own.size()));
    Communicator::Group group(comm);
    for (int peer = 0; peer < size; ++peer) {
      group.send(own.data(), own.size(), DType::uint8, peer);
      group.recv(received[peer].data(), own.size(), DType::uint8, peer);
    }
    group.submit();
    for (int peer = 0; peer < size; ++peer) EXPECT_TRUE(received[peer] == noise(own.size(), peer));
  });
}

TEST_P(Delivery, ThreadsShareACommunicatorAndAStream) {
  Job(2, GetParam()).run([&](const Communicator& comm) {
    const Stream shared(Device::cpu());
    std::vector<int> values(300);
    std::vector<std::thread> threads(3);
    for (int t = 0; t < 3; ++t) {
      threads[t] = std::thread([&, t] {
        const Stream stream = t == 0 ? Stream() : shared;
        for (int i = t; i < 300; i += 3) {
          if (comm.rank() == 0) comm.send(&(values[i] = i), 1, DType::int32, 1, stream);
          if (comm.rank() == 1) comm.recv(&values[i], 1, DType::int32, 0, stream);
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
    shared.synchronize();
    std::sort(values.begin(), values.end());
    for (int i = 0; i < 300; ++i) ASSERT_EQ(values[i], i);
  });
}

TEST_P(Delivery, StartedTransfersEndWithNobodyWaitingAndMayBeStrided) {
  const Job job(2, GetParam());
  job.fork_each(2, [&](int rank) {
    // Rank 0 sends a matrix transposed, and rank 1 receives it transposed again.
    const std::int64_t rows = 601, columns = 503, extents[] = {columns, rows};
    const std::int64_t strides[] = {1, columns};
    const Bytes expected = noise(4 * rows * columns);
    Bytes matrix = rank == 0 ? expected : Bytes(expected.size());
    const auto engine = comm::Engine::create(job.meet(rank));
    const auto transfer = std::make_shared<comm::Transfer>(comm::Message{
        rank == 0, reinterpret_cast<std::byte*>(matrix.data()), matrix.size() / 4, 0, 1 - rank, 0,
        job.device(rank),
        std::make_shared<comm::Strided>(comm::Strided::of(matrix.data(), 4, 2, extents, strides))});
    if (rank == 0) job.await_stage(1);
    engine->start({transfer, {}});
    if (rank == 1) {
      EXPECT_FALSE(engine->wait(*transfer, 2ms));
      job.advance_stage();
    }
    if (job.has_device(rank)) {
      const Stream stream(Device::cpu());
      engine->wait_on(stream, transfer);
      stream.synchronize();
      EXPECT_TRUE(transfer->done);
    }
    while (!transfer->done) std::this_thread::sleep_for(1ms);
    EXPECT_TRUE(engine->wait(*transfer, 0s));
    EXPECT_TRUE(matrix == expected);
    engine->close(true);
  });
}

TEST_P(Delivery, ClosingFinishesWhatIsQueuedAndItCanStillBeReceived) {
  const Job job(2, GetParam());
  job.run([&](const Communicator& comm) {
    if (comm.rank() == 0) {
      const Stream stream(Device::cpu());
      const int value = 42;
      stream.launch([] { std::this_thread::sleep_for(10ms); });
      comm.send(&value, 1, DType::int32, 1, stream);
      if (GetParam() == Transport::device) job.advance_stage();  // Its staging must be read first.
      comm.close();
      job.advance_stage();
      EXPECT_TRUE(fails_saying({"closed"}, [&] { send_int(comm, 1, 1); }));
      return;
    }
    job.await_stage(1);
    std::this_thread::sleep_for(30ms);
    EXPECT_EQ(recv_int(comm, 0), 42);
    EXPECT_TRUE(fails_saying({"rank 0"}, [&] { recv_int(comm, 0); }));
  });
}

TEST_P(Delivery, QueuedWorkMayHoldTheLastReference) {
  const Job job(2, GetParam());
  job.fork_each(2, [&](int rank) {
    auto comm = std::make_shared<Communicator>(job.join(rank));
    if (rank == 1) {
      EXPECT_EQ(recv_int(*comm, 0), 42);
      EXPECT_TRUE(fails_saying({"rank 0"}, [&] { recv_int(*comm, 0); }));
      return job.advance_stage();
    }
    const Stream stream(Device::cpu());
    const int value = 42;
    stream.launch([&job, comm] { job.await_stage(1); });
    comm->send(&value, 1, DType::int32, 1, stream);
    comm.reset();
    job.advance_stage();
    stream.synchronize();
    job.await_stage(2);
  });
}

TEST(HostDelivery, MessagePast4GiB) {
  if (is_slow_build) GTEST_SKIP() << "only in the release build";
  Job(2).run([](const Communicator& comm) {
    // The first and last windows are memory of their own. Those between are one, to spare pages.
    constexpr std::size_t window = 4 << 20, windows = 1025, bytes = windows * window - 12345;
    const int access = PROT_READ | PROT_WRITE;
    auto* data = static_cast<unsigned char*>(mmap(
        nullptr, windows * window, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    ASSERT_NE(data, MAP_FAILED);
    const comm::SharedMemory middle(window);
    for (std::size_t i = 1; i + 1 < windows; ++i) {
      ASSERT_NE(mmap(data + i * window, window, access, MAP_SHARED | MAP_FIXED | MAP_POPULATE,
                     middle.descriptor(), 0),
                MAP_FAILED);
    }
    if (comm.rank() == 1) comm.recv(data, bytes, DType::uint8, 0);
    for (const std::size_t i : {0UL, 1UL, windows - 1}) {
      const Bytes expected = noise(std::min(window, bytes - i * window), i);
      if (comm.rank() == 0) std::memcpy(data + i * window, expected.data(), expected.size());
      EXPECT_EQ(std::memcmp(data + i * window, expected.data(), expected.size()), 0);
    }
    if (comm.rank() == 0) comm.send(data, bytes, DType::uint8, 1);
  });
}

// TSan can't follow memory that is mapped twice, so here both ends of the rings share a mapping.
TEST(HostDelivery, TwoThreadsOnOneMapping) {
  Job(1).fork_each(1, [](int) {
    const comm::Segment segment = comm::Segment::create(256);
    comm::Doorbell::Words words[2] = {};
    const Bytes source = noise(20000);
    const auto side = [&](int rank) {
      const comm::Doorbell doorbell(&words[rank]);
      comm::Channel channel({rank, 1 - rank, doorbell, comm::Doorbell(&words[1 - rank]), 30s},
                            segment, {});
      std::minstd_rand random(3);
      for (int i = 0; i < 2000; ++i) {
        const bool sending = random() % 2 == static_cast<unsigned>(rank);
        const std::size_t bytes = random() % (i % 10 == 0 ? source.size() : 64);
        Bytes data = sending ? source : Bytes(source.size());
        comm::Transfer transfer({sending,
                                 reinterpret_cast<std::byte*>(data.data()),
                                 bytes,
                                 static_cast<comm::Element>(DType::uint8),
                                 1 - rank,
                                 i,
                                 {},
                                 {}});
        transfer.reached = true;
        comm::TransferQueue& queue = sending ? channel.outgoing : channel.incoming;
        queue.push(transfer);
        comm::progress_until(
            doorbell, [&](const auto& visit) { visit(queue); },
            [&] { return transfer.done.load(); });
        ASSERT_FALSE(transfer.failure);
        ASSERT_EQ(std::memcmp(data.data(), source.data(), bytes), 0);
      }
    };
    std::thread other(side, 1);
    side(0);
    other.join();
  });
}

TEST(DeviceDelivery, StagingIsFixedPerPairAndOutlivesItsImporter) {
  const Job job(3, Transport::device);
  job.fork_each(3, [&](int rank) {
    {
      const Communicator comm = job.join(rank);
      if (rank == 1) job.await_stage(1);
      for (int i = 0; i < 3; ++i) {
        if (rank == 0) send_int(comm, i, 1);
        if (rank == 0 && i == 0) job.advance_stage();
        if (rank == 1) {
          EXPECT_EQ(recv_int(comm, 0), i);
        }
      }
      EXPECT_EQ(EmulatedDevice::mappings(), rank < 2 ? 3U : 0U);  // One for each rank.
      if (rank > 0) job.await_stage(2);
    }
    EXPECT_EQ(EmulatedDevice::mappings(), rank == 0 ? 1U : 0U);
    if (rank == 2) return;
    job.advance_stage();
    job.await_stage(3);
    // The next channel to end frees what has come back since.
    {
      const Communicator alone = Job(1, Transport::device).join(0);
      Communicator::Group group(alone);
      group.send(nullptr, 0, DType::int32, 0);
      group.recv(nullptr, 0, DType::int32, 0);
      group.submit();
    }
    EXPECT_EQ(EmulatedDevice::mappings(), 0U);
  });
}
