// Matching by tag and source. tests/python/torch tests it through torch.distributed.
#include "comm/matching/matcher.hpp"

#include "job.hpp"

namespace {

std::shared_ptr<comm::Transfer> start(comm::Matcher& matcher, bool sending, Bytes& data, int peer,
                                      int tag) {
  auto transfer = std::make_shared<comm::Transfer>(
      comm::Message{sending, reinterpret_cast<std::byte*>(data.data()), data.size(),
                    static_cast<comm::Element>(DType::uint8), peer, tag, nullptr, nullptr});
  matcher.start(transfer);
  return transfer;
}

/// Returns the sender, for a receive.
int move_now(comm::Matcher& matcher, bool sending, Bytes& data, int peer, int tag = 0) {
  const auto transfer = start(matcher, sending, data, peer, tag);
  EXPECT_TRUE(matcher.wait(*transfer, 60s));
  return transfer->sender;
}

/// Rank 1 tells rank 0 its process's number, and waits for `stage`.
void offer_to_be_stopped(comm::Matcher& matcher, const Job& job, int stage) {
  const pid_t own = getpid();
  Bytes pid(sizeof own);
  std::memcpy(pid.data(), &own, sizeof own);
  move_now(matcher, true, pid, 0);
  job.advance_stage();
  job.await_stage(stage);
}

/// Rank 0 stops the process of rank 1, and returns its number.
pid_t stop_peer(comm::Matcher& matcher, const Job& job) {
  pid_t peer = 0;
  Bytes pid(sizeof peer);
  move_now(matcher, false, pid, 1);
  std::memcpy(&peer, pid.data(), sizeof peer);
  job.await_stage(1);
  kill(peer, SIGSTOP);
  std::this_thread::sleep_for(100ms);
  return peer;
}

class Matching : public OnEveryTransport {};

}  // namespace

INSTANTIATE_TEST_SUITE_P(, Matching, testing::Values(Transport::host, Transport::tcp),
                         OnEveryTransport::name);

TEST_P(Matching, AMessageOutlivesItsSender) {
  for (const std::size_t bytes : {0UL, 8UL, 300'000UL, 5'000'000UL}) {
    const Job job(2, GetParam());
    const auto body = [&](int rank) {
      const auto matcher = comm::Matcher::create(job.meet(rank));
      Bytes data = rank == 0 ? noise(bytes) : Bytes(bytes);
      move_now(*matcher, rank == 0, data, 1 - rank);
      if (rank == 0) raise(SIGKILL);
      EXPECT_TRUE(data == noise(bytes));
    };
    job.fork_each(2, body, 1U << 0);
  }
}

TEST_P(Matching, ASendSucceedsIfItsReceiverAbortsOnceItHasTheMessage) {
  for (int round = 0; round < 10; ++round) {
    const Job job(2, GetParam());
    job.fork_each(2, [&](int rank) {
      const auto matcher = comm::Matcher::create(job.meet(rank));
      Bytes data(1'000'000);
      move_now(*matcher, rank == 0, data, 1 - rank);
      if (rank == 1) matcher->shut(comm::CloseReason::aborted);
    });
  }
}

TEST_P(Matching, AShortSendThatNobodyAwaitsSurvivesClosing) {
  for (int round = 0; round < 10; ++round) {
    const Job job(2, GetParam());
    job.fork_each(2, [&](int rank) {
      const auto matcher = comm::Matcher::create(job.meet(rank));
      Bytes data = rank == 0 ? noise(4000) : Bytes(4000);
      if (rank == 0) {
        start(*matcher, true, data, 1, 0);
        matcher->shut(comm::CloseReason::closed);
        return job.advance_stage();
      }
      job.await_stage(1);
      move_now(*matcher, false, data, 0);
      EXPECT_TRUE(data == noise(4000));
    });
  }
}

TEST(Matcher, ASendBetweenHostsFailsIfItsPeerDiesBeforeItArrives) {
  const Job job(2, Transport::tcp);
  const auto body = [&](int rank) {
    const auto matcher = comm::Matcher::create(job.meet(rank));
    Bytes data(8);
    if (rank == 1) return offer_to_be_stopped(*matcher, job, 2);
    const pid_t peer = stop_peer(*matcher, job);
    const auto send = start(*matcher, true, data, 1, 0);
    kill(peer, SIGKILL);
    EXPECT_TRUE(fails_saying({"rank 1 has died"}, [&] { matcher->wait(*send, 60s); }));
  };
  job.fork_each(2, body, 1U << 1);
}

TEST(Matcher, ASendBetweenHostsThatIsWithdrawnNoLongerReadsItsArray) {
  const Job job(2, Transport::tcp);
  job.fork_each(2, [&](int rank) {
    const auto matcher = comm::Matcher::create(job.meet(rank));
    std::vector<Bytes> messages(3, Bytes(comm::eager_limit, 1));
    if (rank == 1) {
      offer_to_be_stopped(*matcher, job, 2);
      std::this_thread::sleep_for(100ms);  // What was sent arrives, whole or in part.
      for (Bytes& message : messages) {
        const auto receive = start(*matcher, false, message, 0, 0);
        while (!receive->done) std::this_thread::sleep_for(1ms);
        EXPECT_TRUE(message == Bytes(comm::eager_limit, 1));
      }
      return job.advance_stage();
    }
    const pid_t peer = stop_peer(*matcher, job);
    shrink_send_buffers();
    std::shared_ptr<comm::Transfer> send;
    for (Bytes& message : messages) send = start(*matcher, true, message, 1, 0);
    EXPECT_FALSE(matcher->wait(*send, 50ms));
    matcher->withdraw(*send, comm::CloseReason::timed_out, "gave up");
    EXPECT_TRUE(fails_saying({"gave up"}, [&] { matcher->wait(*send, 0s); }));
    for (Bytes& message : messages) std::ranges::fill(message, 2);
    kill(peer, SIGCONT);
    job.advance_stage();
    job.await_stage(3);
  });
}

TEST_P(Matching, ThreadsWithATagEachExchangeMessagesOfAllSizes) {
  const Job job(2, GetParam());
  job.fork_each(2, [&](int rank) {
    const auto matcher = comm::Matcher::create(job.meet(rank));
    const auto exchange = [&](int tag) {
      std::minstd_rand random(tag + 1);
      for (int i = 0; i < 300; ++i) {
        const std::size_t bytes = random() % (i % 30 == 0 ? 700'000 : 20'000);
        Bytes own = noise(bytes, i + rank), received(bytes);
        const auto sent = start(*matcher, true, own, 1 - rank, tag);
        const int source = i % 2 == 0 ? comm::any_source : 1 - rank;
        EXPECT_EQ(move_now(*matcher, false, received, source, tag), 1 - rank);
        EXPECT_TRUE(matcher->wait(*sent, 60s));
        ASSERT_TRUE(received == noise(bytes, i + 1 - rank));
      }
    };
    std::thread other(exchange, 1);
    exchange(0);
    other.join();
  });
}

TEST_P(Matching, AnySourceHearsOfADeathOnceAndOfTheLastDeparture) {
  const Job job(3, GetParam());
  const auto body = [&](int rank) {
    const auto matcher = comm::Matcher::create(job.meet(rank));
    Bytes data(8);
    if (rank == 2) job.await_stage(1);
    if (rank > 0) move_now(*matcher, true, data, 0);
    if (rank == 1) raise(SIGKILL);
    if (rank == 2) return;
    const auto receive = [&] { return move_now(*matcher, false, data, comm::any_source); };
    EXPECT_EQ(receive(), 1);
    EXPECT_TRUE(fails_saying({"any rank", "rank 1 has died"}, receive));
    job.advance_stage();
    EXPECT_EQ(receive(), 2);
    EXPECT_TRUE(fails_saying({"no other rank", "rank 2 has closed"}, receive));
  };
  job.fork_each(3, body, 1U << 1);
}

TEST(Matcher, AnySourceTellsADeathFromACloseBeforeAnyMessage) {
  for (const bool dies : {true, false}) {
    const Job job(3);
    const auto body = [&](int rank) {
      const auto matcher = comm::Matcher::create(job.meet(rank));
      Bytes data(8);
      if (rank == 1 && dies) raise(SIGKILL);
      if (rank == 1) return matcher->shut(comm::CloseReason::closed);
      if (rank == 2) {
        job.await_stage(1);
        move_now(*matcher, true, data, 0);
        return;
      }
      while (matcher->departures().empty()) std::this_thread::sleep_for(1ms);
      if (dies) {
        EXPECT_TRUE(fails_saying({"any rank", "rank 1 has died"},
                                 [&] { move_now(*matcher, false, data, comm::any_source); }));
      }
      const auto receive = start(*matcher, false, data, comm::any_source, 0);
      job.advance_stage();
      EXPECT_TRUE(matcher->wait(*receive, 60s));
      EXPECT_EQ(receive->sender, 2);
    };
    job.fork_each(3, body, dies ? 1U << 1 : 0);
  }
}

TEST_P(Matching, ARankThatGivesUpDoesNotTakeItsPeerForDead) {
  for (const bool by_abort : {true, false}) {
    const Job job(2, GetParam());
    job.fork_each(2, [&](int rank) {
      const auto matcher = comm::Matcher::create(job.meet(rank));
      Bytes data(1'000'000);
      move_now(*matcher, rank == 0, data, 1 - rank);
      if (rank == 1) {
        EXPECT_TRUE(fails_saying({"rank 0 has"}, [&] { move_now(*matcher, false, data, 0); }));
        job.advance_stage();
        job.await_stage(2);
        return matcher->shut(comm::CloseReason::closed);
      }
      const auto send = start(*matcher, true, data, 1, /*tag=*/1);
      if (by_abort) matcher->shut(comm::CloseReason::aborted);
      matcher->withdraw(*send, comm::CloseReason::timed_out, "timed out");
      job.await_stage(1);
      std::this_thread::sleep_for(50ms);
      EXPECT_EQ(matcher->departures(), std::vector<std::string>());
      job.advance_stage();
      if (by_abort) return;
      while (matcher->departures().empty()) std::this_thread::sleep_for(1ms);
      EXPECT_EQ(matcher->departures()[0], "rank 1 has closed its communicator");
    });
  }
}

TEST_P(Matching, BothRanksMaySendAShortMessageFirst) {
  const Job job(2, GetParam());
  job.fork_each(2, [&](int rank) {
    const auto matcher = comm::Matcher::create(job.meet(rank));
    for (const std::size_t bytes : {16'385UL, 32'768UL, 250'001UL, comm::eager_limit}) {
      for (int i = 0; i < 20; ++i) {
        Bytes own = noise(bytes, i + rank), received(bytes);
        move_now(*matcher, true, own, 1 - rank);
        move_now(*matcher, false, received, 1 - rank);
        ASSERT_TRUE(received == noise(bytes, i + 1 - rank));
      }
    }
  });
}

TEST_P(Matching, TransfersMoveWhileAWaitersCheckForInterruptionBlocks) {
  const Job job(2, GetParam());
  job.fork_each(2, [&](int rank) {
    const auto matcher = comm::Matcher::create(job.meet(rank));
    Bytes large(3'000'000), last(8);
    if (rank == 1) {
      job.await_stage(1);
      move_now(*matcher, true, large, 0, 1);
      job.advance_stage();
      move_now(*matcher, true, last, 0, 2);
      return;
    }
    const auto unawaited = start(*matcher, false, large, 1, 1);
    static const Job* const stages = &job;
    const detail::os::InterruptionScope blocking([] {
      static std::once_flag first;
      std::call_once(first, [] { stages->advance_stage(); });
      stages->await_stage(2);
    });
    move_now(*matcher, false, last, 1, 2);
    EXPECT_TRUE(matcher->wait(*unawaited, 60s));
  });
}

TEST(Matcher, ACorruptPacketIsAnError) {
  using Kind = comm::Packet::Kind;
  for (const comm::Packet& packet : {comm::Packet{.count = 1 << 20, .bytes = 4 << 20},
                                     {.count = 1, .bytes = 8},
                                     {.count = 1 << 20, .bytes = 16 << 10},
                                     {.bytes = 8, .kind = Kind::eager_rest},
                                     {.count = 1, .element = 200, .kind = Kind::request_to_send},
                                     {.number = 5, .kind = Kind::clear_to_send},
                                     {.bytes = 8, .kind = Kind::data},
                                     {.count = 1, .kind = Kind::credit},
                                     {.kind = static_cast<Kind>(9)}}) {
    const Job job(2);
    job.fork_each(2, [&](int rank) {
      if (rank == 0) {
        const auto matcher = comm::Matcher::create(job.meet(0));
        Bytes data(8);
        EXPECT_TRUE(
            fails_saying({"rank 1", "corrupt"}, [&] { move_now(*matcher, false, data, 1); }));
        return job.advance_stage();
      }
      comm::Connector connector(job.meet(1));
      comm::Channel& channel = connector.channel_to(0);
      comm::Ring out = channel.segment.ring(1, 0);
      out.slot(0).header = std::bit_cast<comm::Header>(packet);
      out.publish();
      channel.ends.peer_doorbell.ring(comm::Doorbell::everything);
      job.await_stage(1);
    });
  }
}
