// When UCX is used, and the settings that we give it.
#include "job.hpp"

namespace {

class UcxSettings : public testing::Test {
  void SetUp() override {
    if (!TRANSDUCT_HAS_UCX) GTEST_SKIP() << "built without UCX";
  }
};

}  // namespace

TEST(Ucx, IsAnErrorInABuildWithoutIt) {
  if (TRANSDUCT_HAS_UCX) GTEST_SKIP() << "built with UCX";
  Job(2, Transport::ucx).run([](const Communicator& comm) {
    if (comm.rank() == 1) return;
    EXPECT_TRUE(
        fails_with(ErrorCode::unsupported, {"UCX_NET_DEVICES"}, [&] { send_int(comm, 1, 1); }));
  });
}

TEST_F(UcxSettings, APairUsesUcxOnlyIfBothRanksPreferIt) {
  const Job job(4, Transport::ucx);
  job.fork_each(4, [&](int rank) {
    const auto prefers_ucx = [](int rank) { return rank == 1 || rank == 2; };
    comm::Connector connector(job.meet(rank), prefers_ucx(rank));
    for (int peer = rank + 1; peer < 4; ++peer) connector.channel_to(peer);
    job.advance_stage();
    job.await_stage(4);
    for (int peer = 0; peer < 4; ++peer) {
      if (peer == rank) continue;
      const bool uses_ucx = !connector.channel_to(peer).ends.proxy->uses_channel_socket();
      EXPECT_EQ(uses_ucx, prefers_ucx(rank) && prefers_ucx(peer)) << rank << " and " << peer;
    }
  });
}

TEST_F(UcxSettings, RanksWithOtherSegmentSizesAreRefused) {
  const Job job(2, Transport::ucx);
  job.fork_each(2, [&](int rank) {
    if (rank == 1) setenv("UCX_TCP_TX_SEG_SIZE", "5001", 1);
    const Communicator comm = job.join(rank);
    EXPECT_TRUE(fails_saying({"segment sizes", "5001"}, [&] { send_int(comm, 1, 1 - rank); }));
    job.advance_stage();
    job.await_stage(2);
  });
}

TEST_F(UcxSettings, NoSocketHasKeepaliveWhichAnOutageWouldTrip) {
  const Job job(2, Transport::ucx);
  job.run([&](const Communicator& comm) {
    send_int(comm, 1, 1 - comm.rank());
    recv_int(comm, 1 - comm.rank());
    int sockets = 0;
    for (int descriptor = 3; descriptor < 256; ++descriptor) {
      int keepalive = 0;
      socklen_t length = sizeof keepalive;
      if (getsockopt(descriptor, SOL_SOCKET, SO_KEEPALIVE, &keepalive, &length) == 0) ++sockets;
      EXPECT_EQ(keepalive, 0) << descriptor;
    }
    EXPECT_GE(sockets, 4);
    job.advance_stage();
    job.await_stage(2);
  });
}
