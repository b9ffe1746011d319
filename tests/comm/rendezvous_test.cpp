// How ranks meet and open channels, and which clients are refused.
#include <sched.h>

#include <fstream>
#include <set>

#include "in_child.hpp"
#include "job.hpp"
#include "transduct/version.hpp"

namespace {

void swap_ranks(const Communicator& comm) {
  send_int(comm, comm.rank(), 1 - comm.rank());
  EXPECT_EQ(recv_int(comm, 1 - comm.rank()), 1 - comm.rank());
}

/// A socket to `address`, once somebody listens there.
comm::Descriptor call_at(const comm::Address& address) {
  while (true) {
    if (comm::Descriptor socket = comm::connect_to(address, comm::Deadline(10s))) return socket;
    std::this_thread::sleep_for(1ms);
  }
}

void write_to(const comm::Descriptor& socket, const std::string& bytes) {
  ASSERT_EQ(write(socket.get(), bytes.data(), bytes.size()), static_cast<ssize_t>(bytes.size()));
}

bool is_refused(const comm::Descriptor& socket, const char* word) {
  return fails_saying({word}, [&] { comm::Frame::answer_of(0, socket, comm::Deadline(10s)); });
}

}  // namespace

TEST(Rendezvous, BadSettingsAreRefused) {
  const auto refused = [](const char* word, int rank, int size, const char* rendezvous,
                          const CommunicatorOptions& options = {}) {
    return fails_with(ErrorCode::invalid_argument, {word},
                      [&] { const Communicator comm(rank, size, rendezvous, options); });
  };
  EXPECT_TRUE(refused("size", 0, 0, "/a"));
  EXPECT_TRUE(refused("4096", 0, 5000, "/a"));
  EXPECT_TRUE(refused("rank", 2, 2, "/a"));
  EXPECT_TRUE(refused("timeout", 0, 1, "/a", {.timeout = -1s}));
  EXPECT_TRUE(refused("name", 0, 1, "/a", {.name = std::string(65, 'n')}));
  EXPECT_TRUE(refused("token", 0, 1, "/a", {.token = std::string(129, 't')}));
  for (const char* rendezvous :
       {"", "udp://localhost:1", "tcp://localhost", "tcp://:5",
        "tcp://localhost:", "tcp://localhost:65536", "tcp://localhost:5x"}) {
    EXPECT_TRUE(refused("rendezvous", 0, 1, rendezvous)) << rendezvous;
  }
}

TEST(Rendezvous, ByPathOrTcpAgainAndAgain) {
  for (int way = 0; way < 3; ++way) {
    Job job(2);
    if (way > 0) job.use_loopback();
    if (way == 2) job.token.clear();
    job.fork_each(2, [&](int rank) {
      const std::string spelling = way == 0 && rank == 1 ? "/." : "";
      for (const char* name : {"", "", "second"}) {
        const Communicator comm(rank, 2, job.rendezvous + spelling,
                                {.name = name, .timeout = 20s, .token = job.token});
        EXPECT_EQ(comm.name(), name);
        EXPECT_EQ(comm.timeout(), 20s);
        swap_ranks(comm);
      }
    });
  }
}

TEST(Rendezvous, FromTheEnvironmentOfALauncher) {
  using Names = std::array<const char*, 4>;
  for (const Names& names : {Names{"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT"},
                             Names{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                   "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"},
                             Names{"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "UNUSED"}}) {
    Job(2).fork_each(2, [&](int rank) {
      clearenv();
      const auto start = [] { swap_ranks(Communicator::from_environment({.timeout = 20s})); };
      EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"torchrun"}, start));
      setenv(names[0], std::to_string(rank).c_str(), 1);
      EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {names[1]}, start));
      setenv(names[1], "2", 1);
      EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"TRANSDUCT_RENDEZVOUS"}, start));
      setenv(names[2], "2", 1);
      setenv(names[3], std::to_string(getppid()).c_str(), 1);
      start();
    });
  }
}

TEST(Rendezvous, AbsentRankIsNamed) {
  const Job job(3, Transport::host, 0.05);
  EXPECT_TRUE(fails_saying({"timed out", "rank 1, rank 2"}, [&] { job.meet(0); }));
  EXPECT_TRUE(fails_saying({"timed out", "rank 0"}, [&] { job.meet(2); }));
}

TEST(Rendezvous, DisagreementIsNamedOnAllRanks) {
  const auto all_fail = [](const char* word, const std::vector<comm::Settings>& ranks) {
    Job job(0);
    job.use_loopback();
    job.fork_each(static_cast<int>(ranks.size()), [&](int index) {
      EXPECT_TRUE(fails_saying({word}, [&] { comm::meet(ranks[index], job.rendezvous); }));
    });
  };
  all_fail("rank 1 has size 3", {{0, 2, "", "t", 20s}, {1, 3, "", "t", 20s}});
  all_fail("the name 'b'", {{0, 2, "a", "t", 20s}, {1, 2, "b", "t", 20s}});
  all_fail("claim to be rank 1",
           {{0, 3, "", "t", 20s}, {1, 3, "", "t", 20s}, {1, 3, "", "t", 20s}});
}

TEST(Rendezvous, VersionMismatchIsNamed) {
  const Job job(2);
  job.fork_each(2, [&](int rank) {
    if (rank == 0) {
      EXPECT_TRUE(fails_saying({"version mismatch", version(), "9.8.7", "protocol 99"},
                               [&] { job.join(0); }));
      return;
    }
    const comm::Descriptor socket = call_at(comm::meeting_point(job.rendezvous, job.settings(1)));
    write_to(socket, comm::bytes_of(comm::Preamble{.protocol = 99, .release = "9.8.7"}));
    EXPECT_TRUE(is_refused(socket, "9.8.7"));
  });
}

TEST(Rendezvous, StrangersAreRefusedAndHoldNobodyUp) {
  Job job(2);
  job.use_loopback();
  job.fork_each(2, [&](int rank) {
    if (rank == 0) return swap_ranks(job.join(0));
    const comm::Address address = comm::meeting_point(job.rendezvous, job.settings(1));
    const comm::Descriptor silent = call_at(address), noisy = call_at(address),
                           huge = call_at(address);
    write_to(noisy, "GET / HTTP/1.1\r\n\r\n");
    write_to(huge, comm::bytes_of(comm::Preamble{.body_bytes = 1ULL << 60}));
    EXPECT_TRUE(is_refused(noisy, "lost"));
    EXPECT_TRUE(is_refused(huge, "lost"));
    EXPECT_TRUE(fails_saying({"tokens differ"}, [&] {
      const Communicator stranger(1, 2, job.rendezvous, {.token = "secreT"});
    }));
    swap_ranks(job.join(1));
  });
}

TEST(Rendezvous, AnotherUserIsRefused) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can be two users";
  const Job job(2);
  job.fork_each(3, [&](int index) {
    if (index == 1) job.await_stage(1);
    if (index < 2) return swap_ranks(job.join(index));
    ASSERT_EQ(seteuid(65534), 0);
    const comm::Descriptor socket = call_at(comm::meeting_point(job.rendezvous, job.settings(1)));
    comm::send_frame(socket, comm::FrameKind::join, comm::bytes_of(comm::JoinRequest{1, 2, {}, {}}),
                     comm::Deadline(10s));
    EXPECT_TRUE(is_refused(socket, "another user"));
    EXPECT_TRUE(fails_saying({"another user"}, [&] { job.join(1); }));
    job.advance_stage();
  });
}

TEST(Handshake, CorruptHandshakesAreRefusedAndLeaveNothingCached) {
  const Job job(2);
  job.fork_each(2, [&](int rank) {
    if (rank == 0) {
      const Communicator comm = job.join(0);
      job.await_stage(1);
      return swap_ranks(comm);
    }
    comm::Roster roster = job.meet(1);
    const std::uint64_t ours = roster.members[1].id, theirs = roster.members[0].id;
    const auto refused = [&](const char* word, const std::string& body,
                             std::initializer_list<int> files) {
      const comm::Descriptor socket = call_at(comm::Address::local(theirs));
      comm::send_frame(socket, comm::FrameKind::open, body, comm::Deadline(10s), {}, files);
      return is_refused(socket, word);
    };
    const std::size_t bytes = comm::Segment::size(comm::Segment::local_chunk_bytes);
    const comm::SharedMemory doorbell(sizeof(comm::Doorbell::Words)), rings(bytes), cramped(4096);
    const comm::Descriptor unsealed(memfd_create("shrinkable", 0));
    ASSERT_EQ(ftruncate(unsealed.get(), static_cast<off_t>(bytes)), 0);
    const std::string sound = comm::bytes_of(comm::Handshake{ours, theirs, 0, 1});
    EXPECT_TRUE(refused("corrupt", "short", {}));
    EXPECT_TRUE(refused("corrupt", comm::bytes_of(comm::Handshake{ours, theirs, 0, 1 << 30}), {}));
    EXPECT_TRUE(refused("corrupt", comm::bytes_of(comm::Handshake{ours + 1, theirs, 0, 1}), {}));
    EXPECT_TRUE(refused("without its memory", sound, {}));
    EXPECT_TRUE(refused("not sealed", sound, {doorbell.descriptor(), cramped.descriptor()}));
    EXPECT_TRUE(refused("not sealed", sound, {doorbell.descriptor(), unsealed.get()}));
    EXPECT_TRUE(refused("not sealed", sound, {unsealed.get(), rings.descriptor()}));
    job.advance_stage();
    swap_ranks(comm::CommunicatorAccess::make(comm::Engine::create(std::move(roster)), nullptr));
  });
}

TEST(Handshake, ThatTimedOutIsTriedAgain) {
  const Job job(2);
  job.fork_each(2, [&](int rank) {
    comm::Roster roster = job.meet(rank);
    if (rank == 0) roster.settings.timeout = 500ms;
    if (rank == 1) job.await_stage(1);  // Nobody answers yet.
    const Communicator comm =
        comm::CommunicatorAccess::make(comm::Engine::create(std::move(roster)), nullptr);
    if (rank == 0) {
      EXPECT_TRUE(fails_saying({"timed out", "rank 1"}, [&] { send_int(comm, 7, 1); }));
      job.advance_stage();
    }
    swap_ranks(comm);
  });
}

TEST(Handshake, GivenUpAcrossHostsLeavesNothingCached) {
  const Job job(2, Transport::tcp);
  job.fork_each(2, [&](int rank) {
    comm::Roster roster = job.meet(rank);
    if (rank == 1) {
      const comm::Member& peer = roster.members[0];
      const comm::Handshake handshake{roster.members[1].id, peer.id, 0, 1};
      comm::send_frame(call_at(comm::Address::tcp(peer.ip, static_cast<int>(peer.port))),
                       comm::FrameKind::open, comm::bytes_of(handshake), comm::Deadline(10s),
                       job.token);
      job.advance_stage();
    }
    job.await_stage(1);
    const Communicator comm =
        comm::CommunicatorAccess::make(comm::Engine::create(std::move(roster)), nullptr);
    if (rank == 1) send_int(comm, 7, 0);
    job.advance_stage();
    job.await_stage(3);
    if (rank == 0) {
      EXPECT_EQ(recv_int(comm, 1), 7);
    }
  });
}

namespace {

bool shell(const std::string& command) {
  return std::system(command.c_str()) == 0;  // NOLINT(bugprone-command-processor)
}

/// Gives this process a network of its own, which ends with it.
bool leave_network() { return unshare(CLONE_NEWNET) == 0 && shell("ip link set lo up"); }

bool may_make_networks() {
  return holds_in_child(
      [] { return leave_network() && shell("ip link add name v0 type veth peer name v1"); });
}

/// The IPv4 addresses of this network's listening sockets, in the kernel's notation.
std::set<std::string> listening_addresses() {
  std::set<std::string> addresses;
  std::ifstream table("/proc/self/net/tcp");
  std::string index, local, remote, state, rest;
  while (table >> index >> local >> remote >> state && std::getline(table, rest)) {
    if (state == "0A") addresses.insert(local.substr(0, 8));
  }
  return addresses;
}

}  // namespace

TEST(Hosts, TalkAtTheAddressOfTheRendezvous) {
  Job job(2, Transport::tcp);
  const bool apart = may_make_networks();
  std::printf("Two hosts: %s\n", apart ? "network namespaces" : "loopback");
  const auto talk = [&](int rank) {
    const Communicator comm(rank, 2, job.rendezvous, {.timeout = 30s, .token = job.token});
    const Bytes own = noise(9000001, rank);
    Bytes received(own.size());
    Communicator::Group group(comm);
    group.send(own.data(), own.size(), DType::uint8, 1 - rank);
    group.recv(received.data(), own.size(), DType::uint8, 1 - rank);
    group.submit();
    EXPECT_TRUE(received == noise(own.size(), 1 - rank));
    if (apart) {
      EXPECT_EQ(listening_addresses(), std::set<std::string>{rank == 0 ? "010200C0" : "020200C0"});
    }
    job.advance_stage();
    job.await_stage(apart ? 4 : 2);
  };
  if (!apart) {
    return job.fork_each(2, [&](int rank) {
      setenv("TRANSDUCT_HOST_ID", std::to_string(rank).c_str(), 1);
      talk(rank);
    });
  }
  // These addresses exist only on the link between the two namespaces, which reach nothing else.
  job.rendezvous = "tcp://192.0.2.1:29400";
  job.fork_each(1, [&](int) {
    ASSERT_TRUE(leave_network());
    job.fork_each(2, [&](int rank) {
      if (rank == 1) {
        const std::string first = std::to_string(getppid());
        ASSERT_TRUE(leave_network() &&
                    shell("ip link add name v1 type veth peer name v0 netns " + first));
        job.advance_stage();
      }
      job.await_stage(1);
      const std::string link = "v" + std::to_string(rank);
      ASSERT_TRUE(shell("ip address add 192.0.2." + std::to_string(rank + 1) + "/24 dev " + link +
                        " && ip link set " + link + " up"));
      if (rank == 1) {
        EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"TRANSDUCT_TOKEN"},
                               [&] { const Communicator comm(1, 2, job.rendezvous); }));
        job.advance_stage();
      }
      talk(rank);
    });
  });
}
