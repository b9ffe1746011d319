// Ranks that disagree, die, fall silent or write nonsense.
#include <filesystem>
#include <set>

#include "in_child.hpp"
#include "job.hpp"

using Failure = OnEveryTransport;
INSTANTIATE_TEST_SUITE_P(, Failure, Failure::transports(), Failure::name);

TEST(Arguments, BadOnesAreRefusedAndTheCommunicatorStaysUsable) {
  Job(2).run([](const Communicator& comm) {
    const int peer = 1 - comm.rank();
    int value = 0;
    const auto refused = [](const char* word, const std::function<void()>& call) {
      return fails_with(ErrorCode::invalid_argument, {word}, call);
    };
    EXPECT_TRUE(refused("buffer is null", [&] { comm.send(nullptr, 1, DType::int8, peer); }));
    EXPECT_TRUE(refused("dest is rank 2", [&] { comm.send(&value, 1, DType::int8, 2); }));
    EXPECT_TRUE(refused("source is rank -1", [&] { comm.recv(&value, 1, DType::int8, -1); }));
    EXPECT_TRUE(refused("overflows", [&] { comm.recv(&value, 1UL << 61, DType::int64, peer); }));
    EXPECT_TRUE(refused("group", [&] { comm.send(&value, 1, DType::int8, comm.rank()); }));
    EXPECT_TRUE(fails_with(ErrorCode::invalid_dtype, {"12"},
                           [&] { comm.send(&value, 1, static_cast<DType>(12), peer); }));
    Communicator::Group group(comm);
    group.send(&value, 1, DType::int8, peer);
    EXPECT_TRUE(refused("buffer is null", [&] { group.recv(nullptr, 1, DType::int8, peer); }));
    group.recv(&value, 1, DType::int8, comm.rank());
    EXPECT_TRUE(refused("oneself", [&] { group.submit(); }));
    send_int(comm, comm.rank(), peer);
    EXPECT_EQ(recv_int(comm, peer), peer);
  });
}

TEST_P(Failure, MismatchNamesBothSidesAndDropsOnlyThatMessage) {
  Job(2, GetParam()).run([](const Communicator& comm) {
    Bytes data = noise(20 << 20, comm.rank());
    if (comm.rank() == 1) {
      for (const std::size_t count : {35, 35, 35, 0, 5 << 20}) {
        comm.send(data.data(), count, DType::float32, 0);
        send_int(comm, 42, 0);
      }
      return;
    }
    const auto refuse = [&](std::size_t count, DType dtype, int tag, const char* sent,
                            const char* expected) {
      EXPECT_TRUE(fails_saying({"rank 1", sent, expected},
                               [&] { comm.recv(data.data(), count, dtype, 1, {}, tag); }));
      EXPECT_EQ(recv_int(comm, 1), 42);
    };
    refuse(36, DType::float32, 0, "35 float32", "36 float32");
    refuse(35, DType::int32, 0, "35 float32", "35 int32");
    refuse(35, DType::float32, 8, "tag 0 sent", "tag 8 expected");
    refuse(35, DType::float32, 0, " 0 float32", "35 float32");
    refuse(0, DType::float32, 0, "5242880 float32", " 0 float32");
    EXPECT_TRUE(data == noise(data.size(), 0));
  });
}

TEST_P(Failure, OfQueuedWorkSurfacesInWhicheverComesFirst) {
  Job(2, GetParam()).run([](const Communicator& comm) {
    for (int way = 0; way < 3; ++way) {
      if (comm.rank() == 1) {
        send_int(comm, 1, 0);
        send_int(comm, way, 0);
        continue;
      }
      const Stream stream(Device::cpu());
      float wrong = 0;
      comm.recv(&wrong, 1, DType::float32, 1, stream);
      stream.record().synchronize();
      EXPECT_TRUE(fails_saying({"1 int32", "1 float32"}, [&] {
        if (way == 0) stream.synchronize();
        if (way == 1) comm.check();
        if (way == 2) recv_int(comm, 1);
      }));
      comm.check();
      stream.synchronize();
      EXPECT_EQ(recv_int(comm, 1), way);
    }
  });
}

TEST(QueuedFailures, DoNotHideOneAnother) {
  Job(2).run([](const Communicator& comm) {
    if (comm.rank() == 1) {
      for (int i = 0; i < 4; ++i) send_int(comm, i, 0);
      return;
    }
    const Stream stream(Device::cpu());
    int value = 0;
    const auto misreceive = [&](std::initializer_list<int> tags) {
      Communicator::Group group(comm);
      for (const int tag : tags) group.recv(&value, 1, DType::int32, 1, stream, tag);
      group.submit();
      stream.record().synchronize();
    };
    misreceive({1, 2, 2});
    EXPECT_TRUE(fails_saying({"tag 1 ", "tag 2 ", "1 more"}, [&] { comm.check(); }));
    misreceive({3});
    EXPECT_TRUE(fails_saying({"tag 3 "}, [&] { stream.synchronize(); }));
    comm.check();
  });
}

TEST_P(Failure, DeadPeerIsNamedAndOthersGoOn) {
  const Job job(3, GetParam(), 1000);  // Longer than the test may last.
  job.run(
      [&](const Communicator& comm) {
        if (comm.rank() == 1) {
          send_int(comm, 5, 0);
          recv_int(comm, 0);
          // A forked worker outlives it, and must not keep it alive in the peers' eyes.
          if (can_fork_with_threads && fork() == 0) job.await_stage(2), _exit(0);
          raise(SIGKILL);
        } else if (comm.rank() == 2) {
          EXPECT_EQ(recv_int(comm, 0), 6);
          EXPECT_TRUE(fails_saying({"rank 1", "died"}, [&] { recv_int(comm, 1); }));
        } else {
          send_int(comm, recv_int(comm, 1), 1);
          const Stream stream(Device::cpu());
          int value = 0;
          comm.recv(&value, 1, DType::int32, 1, stream);
          EXPECT_TRUE(fails_saying({"rank 1 has died"}, [&] { stream.synchronize(); }));
          EXPECT_TRUE(fails_saying({"rank 1 has died"}, [&] { send_int(comm, 0, 1); }));
          std::this_thread::sleep_for(20ms);
          send_int(comm, 6, 2);
        }
        job.advance_stage();
      },
      1U << 1);
}

TEST_P(Failure, KillAtARandomPointIsNamedAndLeavesNothing) {
  std::minstd_rand random(11);
  const int trials = is_slow_build ? 2 : GetParam() == Transport::host ? 24 : 4;
  for (int trial = 0; trial < trials; ++trial) {
    const Job job(2, GetParam(), 0.25);
    const int victim = trial % 2;
    const long nanoseconds = 200000 + static_cast<long>(random() % (1000000 << random() % 8));
    const auto talk = [&](int rank) {
      Bytes data(3 << 20);
      job.advance_stage();
      job.await_stage(2);
      if (rank == victim) {
        sigevent event{};
        event.sigev_notify = SIGEV_SIGNAL;
        event.sigev_signo = SIGKILL;
        timer_t timer{};
        const itimerspec when{{}, {0, nanoseconds}};
        ASSERT_EQ(timer_create(CLOCK_MONOTONIC, &event, &timer), 0);
        ASSERT_EQ(timer_settime(timer, 0, &when, nullptr), 0);
      }
      const Communicator comm = job.join(rank);
      for (std::size_t turn = 0;; ++turn) {
        const std::size_t bytes = turn * 300007 % data.size();
        if (turn / 2 % 2 == 0 ? rank == 0 : rank == 1) {
          comm.send(data.data(), bytes, DType::uint8, 1 - rank);
        } else {
          comm.recv(data.data(), bytes, DType::uint8, 1 - rank);
        }
      }
    };
    job.fork_each(
        2,
        [&](int rank) {
          EXPECT_TRUE(fails_saying({victim == 0 ? "rank 0" : "rank 1"}, [&] { talk(rank); }));
        },
        1U << victim);
    EXPECT_FALSE(std::filesystem::exists(job.rendezvous));
  }
}

TEST_P(Failure, KillOfEveryRankLeavesNothing) {
  const auto segments = [] {
    std::set<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator("/dev/shm")) {
      const std::string name = entry.path().filename();
      if (name.starts_with("transduct") || name.starts_with("ucx")) names.insert(name);
    }
    return names;
  };
  const auto before = segments();
  const Job job(2, GetParam());
  // The second job can meet at the same place only if the first has left nothing there.
  for (int round = 1; round <= 2; ++round) {
    job.run(
        [&](const Communicator& comm) {
          send_int(comm, 1, 1 - comm.rank());
          recv_int(comm, 1 - comm.rank());
          job.advance_stage();
          job.await_stage(2 * round);
          raise(SIGKILL);
        },
        0b11);
  }
  EXPECT_EQ(segments(), before);
  EXPECT_FALSE(std::filesystem::exists(job.rendezvous));
}

TEST_P(Failure, SilentPeerTimesOutAndLearnsOfIt) {
  const Job job(2, GetParam());
  job.fork_each(2, [&](int rank) {
    comm::Roster roster = job.meet(rank);
    if (rank == 0) roster.settings.timeout = is_slow_build || job.spans_hosts() ? 600ms : 200ms;
    const Communicator comm =
        comm::CommunicatorAccess::make(comm::Engine::create(std::move(roster)), job.device(rank));
    if (rank == 1) {
      send_int(comm, 1, 0);
      job.advance_stage();
      job.await_stage(2);
      EXPECT_TRUE(fails_saying({"rank 0"}, [&] { recv_int(comm, 0); }));
      return;
    }
    job.await_stage(1);
    recv_int(comm, 1);
    const auto start = comm::Clock::now();
    EXPECT_TRUE(fails_saying({"timed out", "waiting for rank 1"}, [&] { recv_int(comm, 1); }));
    EXPECT_GE(comm::Clock::now() - start, comm.timeout());
    // A message that came late must not be taken for the next one.
    EXPECT_TRUE(fails_saying({"timed out"}, [&] { recv_int(comm, 1); }));
    job.advance_stage();
  });
}

TEST_P(Failure, TheTimeoutOfAStartedTransferRunsFromItsWait) {
  const Job job(2, GetParam());
  job.fork_each(2, [&](int rank) {
    comm::Roster roster = job.meet(rank);
    if (rank == 0) roster.settings.timeout = 300ms;
    const auto engine = comm::Engine::create(std::move(roster));
    int value = 0;
    const auto message = [&] {
      return comm::Message{
          rank == 1, reinterpret_cast<std::byte*>(&value), 1, 0, 1 - rank, 0, job.device(rank),
          nullptr};
    };
    if (rank == 1) {
      engine->transfer(message(), {});
      job.advance_stage();
      return job.await_stage(2);
    }
    job.await_stage(1);
    engine->transfer(message(), {});
    const auto idle = std::make_shared<comm::Transfer>(message());
    engine->start({idle, {}});
    std::this_thread::sleep_for(500ms);
    if (!job.has_device(rank)) {  // A device's transfers have a deadline from the start.
      EXPECT_FALSE(idle->done);
    }
    EXPECT_TRUE(fails_saying({"timed out"}, [&] { engine->wait(*idle, 100s); }));
    job.advance_stage();
  });
}

TEST_P(Failure, AbortEndsWaitsOnBothSides) {
  const Job job(2, GetParam(), 1000);
  job.run([&](const Communicator& comm) {
    const int peer = 1 - comm.rank();
    send_int(comm, 1, peer);
    recv_int(comm, peer);
    job.advance_stage();
    if (comm.rank() == 1) {
      EXPECT_TRUE(fails_saying({"rank 0"}, [&] { recv_int(comm, 0); }));
      return job.advance_stage();
    }
    job.await_stage(2);
    const Stream running(Device::cpu()), held_up(Device::cpu());
    int values[2] = {};
    held_up.launch([&] { job.await_stage(3); });
    comm.recv(&values[0], 1, DType::int32, 1, running);
    comm.recv(&values[1], 1, DType::int32, 1, held_up);
    std::thread blocked(
        [&] { EXPECT_TRUE(fails_saying({"aborted"}, [&] { recv_int(comm, 1); })); });
    std::this_thread::sleep_for(20ms);
    comm.abort();
    blocked.join();
    running.record().synchronize();
    held_up.record().synchronize();
    EXPECT_TRUE(fails_saying({"aborted"}, [&] { comm.check(); }));
    EXPECT_TRUE(fails_saying({"aborted"}, [&] { send_int(comm, 1, 1); }));
  });
}

TEST(CallOrder, ThatStreamsContradictTimesOut) {
  const Job job(1, Transport::host, 0.1);
  job.run([&](const Communicator& comm) {
    const Stream late(Device::cpu());
    late.launch([&] { job.await_stage(1); });
    Communicator::Group group(comm);
    for (const Stream& stream : {late, Stream()}) {
      group.send(nullptr, 0, DType::int8, 0, stream);
      group.recv(nullptr, 0, DType::int8, 0, stream);
    }
    EXPECT_TRUE(fails_saying({"timed out", "the earliest call"}, [&] { group.submit(); }));
    job.advance_stage();
  });
}

TEST(Fork, ChildIsRefusedAndHarmsNothing) {
  if (!can_fork_with_threads) GTEST_SKIP() << "this build can't fork with threads";
  Job(2).run([](const Communicator& comm) {
    const int peer = 1 - comm.rank();
    send_int(comm, 1, peer);
    EXPECT_TRUE(holds_in_child([&] {
      comm.close();
      return static_cast<bool>(fails_saying({"fork"}, [&] { send_int(comm, 2, peer); }));
    }));
    send_int(comm, 3, peer);
    EXPECT_EQ(recv_int(comm, peer), 1);
    EXPECT_EQ(recv_int(comm, peer), 3);
  });
}

namespace {

/// Rank 1 writes into the rings by hand, and rank 0 must fail at `call` with `word`.
void corrupt(const std::function<void(comm::Ring& out, comm::Ring& in)>& damage, const char* word,
             const std::function<void(const Communicator&)>& call,
             Transport transport = Transport::host) {
  const Job job(2, transport);
  job.fork_each(2, [&](int rank) {
    if (rank == 0) {
      const Communicator comm = job.join(0);
      job.await_stage(1);
      EXPECT_TRUE(fails_saying({"rank 1", word}, [&] { call(comm); }));
      return job.advance_stage();
    }
    comm::Connector connector(job.meet(1));
    comm::Channel& channel = connector.channel_to(0);
    comm::Ring out = channel.segment.ring(1, 0), in = channel.segment.ring(0, 1);
    damage(out, in);
    channel.ends.peer_doorbell.ring(comm::Doorbell::everything);
    job.advance_stage();
    job.await_stage(2);
  });
}

constexpr std::uint32_t chunk = comm::Segment::local_chunk_bytes;
constexpr comm::Header sound{.count = chunk + 100, .bytes = chunk, .element = 8, .first = 1};

/// ASan watches the ends of the buffer.
void receive(const Communicator& comm) {
  comm.recv(Bytes(sound.count).data(), sound.count, DType::uint8, 1);
}

}  // namespace

TEST(Corruption, OfAnyByteOfAHeaderIsAnError) {
  std::minstd_rand random(5);
  for (std::size_t at = 0; at < 2 * sizeof sound; at += is_slow_build ? 11 : 1) {
    const auto flip = static_cast<std::byte>(1 + random() % 255);
    const auto damage = [&](comm::Ring& out, comm::Ring&) {
      out.slot(0).header = out.slot(1).header = sound;
      out.slot(1).header.first = 0;
      out.slot(1).header.bytes = 100;
      reinterpret_cast<std::byte*>(&out.slot(at / sizeof sound).header)[at % sizeof sound] ^= flip;
      out.publish();
      out.publish();
    };
    corrupt(damage, "corrupt header", receive);
  }
}

TEST(Corruption, OfRingIndicesIsAnError) {
  corrupt([](comm::Ring& out, comm::Ring&) { out.slot(0).sequence = 33; }, "corrupt ring", receive);
  const auto overtake = [](comm::Ring&, comm::Ring& in) {
    for (int i = 0; i < 1000; ++i) in.release();
  };
  corrupt(overtake, "corrupt ring", [](const Communicator& comm) {
    for (int i = 0; i < 1000; ++i) send_int(comm, i, 1);
  });
}

TEST(Corruption, OfAHeaderFromAnotherHostIsAnError) {
  const auto damage = [](comm::Ring& out, comm::Ring&) {
    out.slot(0).header = sound;
    out.slot(0).header.element = 200;
    out.publish();
  };
  corrupt(damage, "corrupt header", receive, Transport::tcp);
}
