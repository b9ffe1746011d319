// A transfer of device memory ends, or times out, while the driver takes no call.
#include "job.hpp"

class BlockedDriver : public OnEveryTransport {};
INSTANTIATE_TEST_SUITE_P(, BlockedDriver,
                         testing::Values(Transport::device, Transport::device_to_host),
                         BlockedDriver::name);

TEST_P(BlockedDriver, DoesNotStopAnExchange) {
  const Job job(2, GetParam());
  job.run([&](const Communicator& comm) {
    constexpr std::size_t bytes = 17'000'003;  // More than the staging holds.
    const int peer = 1 - comm.rank();
    const Bytes own = noise(bytes, comm.rank());
    Bytes received(bytes);
    const Stream stream(Device::cpu());
    if (comm.rank() == 1) {
      job.await_stage(1);
      std::this_thread::sleep_for(20ms);
    }
    Communicator::Group group(comm);
    group.recv(received.data(), bytes, DType::uint8, peer, stream);
    group.send(own.data(), bytes, DType::uint8, peer, stream);
    group.submit();
    job.advance_stage();
    EmulatedDevice::block_the_driver();
    stream.synchronize();
    EXPECT_TRUE(received == noise(bytes, peer));
  });
}

TEST_P(BlockedDriver, DoesNotStopTheTimeout) {
  const Job job(2, GetParam());
  job.fork_each(2, [&](int rank) {
    comm::Roster roster = job.meet(rank);
    if (rank == 0) roster.settings.timeout = 600ms;
    const Communicator comm =
        comm::CommunicatorAccess::make(comm::Engine::create(std::move(roster)), job.device(rank));
    if (rank == 1) return job.await_stage(1);
    const Bytes unwanted(17'000'003);
    const Stream stream(Device::cpu());
    stream.launch([] { std::this_thread::sleep_for(50ms); });
    comm.send(unwanted.data(), unwanted.size(), DType::uint8, 1, stream);
    EmulatedDevice::block_the_driver();
    EXPECT_TRUE(fails_saying({"timed out", "rank 1"}, [&] { stream.synchronize(); }));
    job.advance_stage();
  });
}

namespace {

std::shared_ptr<comm::Transfer> start(comm::Engine& engine, comm::DeviceContext* device,
                                      bool sending, Bytes& data, int peer) {
  auto transfer = std::make_shared<comm::Transfer>(
      comm::Message{sending, reinterpret_cast<std::byte*>(data.data()), data.size(),
                    static_cast<comm::Element>(DType::uint8), peer, 0, device, nullptr});
  engine.start({transfer, {}});
  return transfer;
}

}  // namespace

TEST_P(BlockedDriver, IsFreedByTheTimeoutOfAReceiveThatNobodyAwaits) {
  const Job job(2, GetParam());
  job.fork_each(2, [&](int rank) {
    comm::Roster roster = job.meet(rank);
    if (rank == 0) roster.settings.timeout = 600ms;
    const auto engine = comm::Engine::create(std::move(roster));
    if (rank == 1) return job.await_stage(1);
    Bytes data(8);
    const auto receive = start(*engine, job.device(rank), false, data, 1);
    EmulatedDevice::block_the_driver();
    EXPECT_TRUE(fails_saying({"timed out", "rank 1"}, [&] { engine->wait(*receive, 60s); }));
    job.advance_stage();
  });
}

TEST_P(BlockedDriver, DoesNotStopTheFirstCallToASecondPeer) {
  const Job job(3, GetParam());
  job.fork_each(3, [&](int rank) {
    const auto engine = comm::Engine::create(job.meet(rank));
    const int before = (rank + 2) % 3, after = (rank + 1) % 3;
    Bytes own = noise(1000, rank), received(own.size());
    const auto receive = start(*engine, job.device(rank), false, received, before);
    if (rank > 0) job.await_stage(rank);  // Rank 0 has to send first.
    const auto send = start(*engine, job.device(rank), true, own, after);
    job.advance_stage();
    EXPECT_TRUE(engine->wait(*receive, 60s) && engine->wait(*send, 60s));
    EXPECT_TRUE(received == noise(own.size(), before));
    engine->close(true);
  });
}
