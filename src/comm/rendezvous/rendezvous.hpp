// The rendezvous is how the ranks of a job find one another. Each rank listens on a socket of its
// own. Rank 0 gathers their addresses and hands the list to all, and is then no different from the
// rest.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "comm/rendezvous/listener.hpp"

namespace transduct::detail::comm {

inline constexpr int most_ranks = 4096;

/// What one rank is told before it meets the others.
struct Settings {
  int rank = 0;
  int size = 1;
  std::string name;
  std::string token;  ///< If this is empty, TRANSDUCT_TOKEN is used.
  Seconds timeout{};
  bool uses_device = false;
};

/// What every rank knows of every other.
struct Member {
  std::uint64_t id = 0;    ///< A random number, which names the rank's local socket.
  std::uint64_t host = 0;  ///< This is equal for ranks that can share memory.
  std::uint32_t uses_device = 0;
  std::uint32_t port = 0;  ///< This is 0 unless the ranks met over TCP.
  char ip[64] = {};
};

/// The body of a `join` frame.
struct JoinRequest {
  std::int32_t rank = 0;
  std::int32_t size = 0;
  char name[64] = {};
  Member member;
};

/// The result of the rendezvous: every rank's address, and the sockets on which this one listens.
struct Roster {
  Settings settings;
  std::vector<Member> members;
  Listener listener;

  bool same_host(int peer) const { return members[peer].host == members[settings.rank].host; }
};

/// Returns the address at which rank 0 listens, for a path or for tcp://host:port.
Address meeting_point(const std::string& rendezvous, const Settings& settings);

/// Returns when all ranks have arrived at `rendezvous`.
Roster meet(Settings settings, const std::string& rendezvous);

/// Takes this rank's record, and returns those of all ranks in order.
using AllGather = std::function<std::vector<std::string>(const std::string&)>;

/// Meets through the program's own all-gather, such as that of torch.distributed. Ranks on other
/// hosts can open channels to this one only if the settings have a token, and `own_name` is the
/// name of a network interface or a host name of this machine. The rank then listens at that
/// address.
Roster meet(Settings settings, const AllGather& all_gather, const std::string& own_name = "");

/// Fills in the rank, the size and, if none is set, the job's token from the variables of torchrun,
/// mpirun or srun. Returns the rendezvous.
std::string read_environment(Settings& settings);

/// Returns an environment variable, or "" if it is not set.
std::string variable(const char* name);

}  // namespace transduct::detail::comm
