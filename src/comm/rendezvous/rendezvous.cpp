#include "comm/rendezvous/rendezvous.hpp"

#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <filesystem>
#include <fstream>

#include "runtime/errors/fail.hpp"

namespace transduct::detail::comm {
namespace {

constexpr std::string_view tcp_scheme = "tcp://";
constexpr int highest_port = 65535;
/// A timeout's message stops listing absent ranks after about this many characters.
constexpr std::size_t longest_rank_list = 200;
/// The pause between attempts to reach rank 0 doubles up to this.
constexpr int longest_retry_ms = 50;
/// A rank that has reached rank 0 waits this much longer than rank 0 does, so that it hears from
/// rank 0 which ranks are absent.
constexpr std::chrono::milliseconds extra_wait{500};

/// Where ranks meet.
struct Place {
  std::string rendezvous;
  Address address;
  /// True if the rendezvous names this machine, and the name resolves to a loopback address.
  /// Debian, for one, resolves a machine's own name to 127.0.1.1, while other hosts get its real
  /// address. The ranks on that machine can't know the real address, and so listen on all.
  bool is_own_name = false;
};

struct HostAndPort {
  std::string host;
  int port = 0;
};

HostAndPort host_and_port_of(const std::string& rendezvous) {
  const std::size_t colon = rendezvous.rfind(':');
  const char* const end = rendezvous.data() + rendezvous.size();
  int port = 0;
  const char* const parsed = std::from_chars(&rendezvous[colon + 1], end, port).ptr;
  require(colon > tcp_scheme.size() && parsed == end && port > 0 && port <= highest_port,
          "rendezvous must be tcp://host:port with a port from 1 to 65535, not '", rendezvous, "'");
  std::string host = rendezvous.substr(tcp_scheme.size(), colon - tcp_scheme.size());
  if (host.front() == '[' && host.back() == ']') host = host.substr(1, host.size() - 2);
  return {host, port};
}

/// Says what, besides absence, can keep ranks apart. The text ends the message of a timeout.
std::string other_causes(const Place& place) {
  if (!place.rendezvous.starts_with(tcp_scheme)) return "";
  if (place.address.is_local()) {
    return "; this rank has no token, so it meets only ranks on this host that have none: ranks on "
           "other hosts need a token (TRANSDUCT_TOKEN)";
  }
  const bool is_enclosed = place.address.is_loopback() && !place.is_own_name;
  return std::string("; this rank has a token, so it meets only ranks that have the same") +
         (is_enclosed ? ", and its loopback address does not lead to other hosts" : "");
}

/// FNV-1a, which unlike std::hash is the same in every build.
std::uint64_t hash(std::string_view text) {
  constexpr std::uint64_t offset_basis = 0xcbf29ce484222325, prime = 0x100000001b3;
  std::uint64_t value = offset_basis;
  for (const char letter : text) value = (value ^ static_cast<std::uint8_t>(letter)) * prime;
  return value;
}

/// Returns a number that is equal for ranks that can reach one another by local sockets: the
/// processes of one user, in one network namespace of one running kernel.
std::uint64_t host_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  if (boot.empty() && !os::placeholder()) fail(ErrorCode::runtime, os::out_of_descriptors());
  struct stat network{};
  checked(stat("/proc/self/ns/net", &network), "stat of /proc/self/ns/net");
  return hash(boot + ' ' + std::to_string(network.st_ino) + ' ' + std::to_string(geteuid()) + ' ' +
              variable("TRANSDUCT_HOST_ID"));
}

/// Checks the settings, starts to listen for peers, and returns a roster that knows only this rank.
Roster start_roster(Settings settings) {
  if (settings.token.empty()) settings.token = variable("TRANSDUCT_TOKEN");
  require(settings.size >= 1 && settings.size <= most_ranks, "size must be from 1 to ", most_ranks,
          ", not ", settings.size);
  require(settings.rank >= 0 && settings.rank < settings.size, "rank must be from 0 to ",
          settings.size - 1, ", not ", settings.rank);
  require(settings.timeout.count() > 0, "timeout must be positive, not ", settings.timeout.count());
  require(settings.name.size() <= sizeof JoinRequest::name, "name is longer than ",
          sizeof JoinRequest::name, " bytes");
  require(settings.token.size() <= sizeof Preamble::token, "token is longer than ",
          sizeof Preamble::token, " bytes");
  Roster roster{settings, std::vector<Member>(settings.size), Listener(settings.token)};
  Member& own = roster.members[settings.rank];
  checked(static_cast<int>(getrandom(&own.id, sizeof own.id, 0)), "getrandom");
  own.host = host_identity();
  own.uses_device = settings.uses_device ? 1 : 0;
  roster.listener.listen(Address::local(own.id), "listening for peers");
  return roster;
}

void set_ip(Member& member, const std::string& ip) {
  std::memset(member.ip, 0, sizeof member.ip);
  ip.copy(member.ip, sizeof member.ip);
}

/// The address at which to listen, for a rank whose end of the rendezvous is `own`.
Address listening_address(const Address& own, const Place& place) {
  return place.is_own_name ? own.on_every_interface() : own;
}

/// Listens for other hosts on the IP address that the rendezvous itself uses.
void listen_beside(const Address& address, Roster& roster) {
  if (address.is_local()) return;
  Member& own = roster.members[roster.settings.rank];
  own.port = roster.listener.listen(Address::tcp(address.host(), 0), "listening for peers").port();
  set_ip(own, address.host());
}

/// Records a rank's request to join, and keeps its socket. Throws if the request does not fit this
/// job.
void enrol(Client& client, Roster& roster, std::vector<Descriptor>& joined) {
  const Settings& settings = roster.settings;
  client.frame.check_version();
  JoinRequest request;
  if (client.frame.preamble.kind != FrameKind::join || !client.frame.starts_with(request)) {
    fail(ErrorCode::runtime, "a rank sent a corrupt request to join");
  }
  if (std::strncmp(request.name, settings.name.c_str(), sizeof request.name) != 0) {
    fail(ErrorCode::runtime, "rank ", request.rank, " has the name '", printable(request.name),
         "' but rank 0 has '", settings.name, "'");
  }
  if (request.size != settings.size || request.rank < 0 || request.rank >= settings.size) {
    fail(ErrorCode::runtime, "rank ", request.rank, " has size ", request.size,
         " but rank 0 has size ", settings.size);
  }
  if (request.rank == 0 || joined[request.rank]) {
    fail(ErrorCode::runtime, "two processes claim to be rank ", request.rank);
  }
  roster.members[request.rank] = request.member;
  joined[request.rank] = std::move(client.socket);
}

std::string absentees(const std::vector<Descriptor>& joined) {
  std::string list;
  for (std::size_t rank = 1; rank < joined.size() && list.size() < longest_rank_list; ++rank) {
    if (!joined[rank]) list += (list.empty() ? "rank " : ", rank ") + std::to_string(rank);
  }
  return list;
}

/// Throws if the rendezvous can't succeed any more. At a local socket, a client with another token
/// is this user's own process, so that is an error at once. Over TCP it may be any stranger, so it
/// only serves to explain a timeout.
void check_meeting(const Place& place, const Listener& listener, const Deadline& deadline,
                   const std::vector<Descriptor>& joined) {
  if (listener.has_lacked_descriptors()) fail(ErrorCode::runtime, os::out_of_descriptors());
  const std::string refusal = "a caller was refused because " + std::string(tokens_differ);
  if (listener.has_met_other_token() && place.address.is_local()) {
    fail(ErrorCode::runtime, "at ", place.rendezvous, ", ", refusal);
  }
  if (!deadline.passed()) return;
  fail(ErrorCode::runtime, "timed out after ", deadline.seconds(), " s waiting at ",
       place.rendezvous, " for ", absentees(joined),
       listener.has_met_other_token() ? "; " + refusal : other_causes(place));
}

/// Rank 0's part: it waits for every other rank's `join` frame, and sends the roster to all.
void gather(const Place& place, Roster& roster) {
  const Address address = listening_address(place.address, place);
  const Deadline deadline(roster.settings.timeout);
  Listener listener(roster.settings.token);
  listener.listen(address, "listening as rank 0 at " + place.rendezvous);
  listen_beside(address, roster);
  std::vector<Descriptor> joined(roster.settings.size);
  std::list<Client> clients;
  try {
    for (int missing = roster.settings.size - 1; missing > 0;) {
      check_meeting(place, listener, deadline, joined);
      std::vector<pollfd> watched;
      for (const Descriptor& socket : joined) {
        if (socket) watched.push_back({socket.get(), POLLIN, 0});
      }
      clients = listener.admit(watched, deadline.next_sleep());
      auto event = watched.begin();
      for (std::size_t rank = 1; rank < joined.size(); ++rank) {
        if (!joined[rank]) continue;
        if (event->revents != 0) fail(ErrorCode::runtime, "rank ", rank, " was lost during set-up");
        ++event;
      }
      while (!clients.empty()) {
        enrol(clients.front(), roster, joined);
        clients.pop_front();
        --missing;
      }
    }
  } catch (const Error& error) {
    for (const Client& client : clients) send_refusal(client.socket, error.what());
    for (const Descriptor& socket : joined) send_refusal(socket, error.what());
    listener.refuse_all(error.what());
    throw;
  }
  listener.close();  // This comes first, since a rank that goes on may meet here again.
  std::string body;
  for (const Member& member : roster.members) body += bytes_of(member);
  // A rank that is lost now is reported to whoever first uses it.
  const Deadline writing(roster.settings.timeout);
  for (const Descriptor& socket : joined) send_frame(socket, FrameKind::roster, body, writing);
}

/// The part of every other rank: it sends its `join` frame to rank 0, and waits for the roster.
void join(const Place& place, Roster& roster) {
  const auto& [rendezvous, address, is_own_name] = place;
  const Settings& settings = roster.settings;
  const Deadline deadline(settings.timeout);
  Descriptor socket = connect_to(address, deadline);
  for (int pause = 1; !socket; pause = std::min(2 * pause, longest_retry_ms)) {
    if (deadline.passed()) {
      fail(ErrorCode::runtime, "timed out after ", deadline.seconds(), " s waiting at ", rendezvous,
           " for rank 0", other_causes(place));
    }
    poll(nullptr, 0, std::min(pause, deadline.next_sleep()));
    socket = connect_to(address, deadline);
  }
  if (is_foreign(socket)) fail(ErrorCode::runtime, rendezvous, " is held by another user");
  listen_beside(listening_address(Address::of(socket), place), roster);
  JoinRequest request{settings.rank, settings.size, {}, roster.members[settings.rank]};
  settings.name.copy(request.name, sizeof request.name);
  send_frame(socket, FrameKind::join, bytes_of(request), deadline, settings.token);
  wait_for(socket, POLLIN, Deadline(extra_wait));
  const Frame answer = Frame::answer_of(0, socket, Deadline(settings.timeout));
  if (answer.preamble.kind != FrameKind::roster ||
      answer.body.size() != roster.members.size() * sizeof(Member)) {
    fail(ErrorCode::runtime, "rank 0 sent a corrupt list of ranks");
  }
  std::memcpy(roster.members.data(), answer.body.data(), answer.body.size());
  if (address.is_local()) return;
  // Rank 0 may know its host by another address than the one by which this rank reached it. That
  // also holds for the ranks on its host that listen on every interface.
  set_ip(roster.members[0], address.host());
  for (Member& member : roster.members) {
    const std::string ip = printable(member.ip);
    if (ip == "0.0.0.0" || ip == "::") set_ip(member, address.host());
  }
}

}  // namespace

Address meeting_point(const std::string& rendezvous, const Settings& settings) {
  const auto local = [&](const std::string& key) {
    return Address::local(hash(key + '\n' + settings.name));
  };
  if (!rendezvous.starts_with(tcp_scheme)) {
    require(!rendezvous.empty() && rendezvous.find("://") == std::string::npos,
            "rendezvous must be a path or tcp://host:port, not '", rendezvous, "'");
    std::error_code unreadable;
    const std::filesystem::path path = std::filesystem::absolute(rendezvous, unreadable);
    const std::filesystem::path resolved = std::filesystem::weakly_canonical(path, unreadable);
    require(!unreadable, "rendezvous '", rendezvous, "': ", unreadable.message());
    return local((resolved / "").string());
  }
  const auto [host, port] = host_and_port_of(rendezvous);
  const Address address = Address::tcp(host, port);
  if (!settings.token.empty()) return address;
  // TCP can't tell who is calling. Without a token, ranks meet at a local socket, where the kernel
  // tells which user has connected.
  require(address.is_ours(), "rendezvous ", rendezvous,
          " is on another host, which needs a token: give every rank the same secret as `token` or "
          "in TRANSDUCT_TOKEN");
  return local("tcp port " + std::to_string(port));
}

Roster meet(Settings settings, const std::string& rendezvous) {
  Roster roster = start_roster(std::move(settings));
  const Address address = meeting_point(rendezvous, roster.settings);
  if (roster.settings.size == 1) return roster;
  const bool is_own_name = !address.is_local() && address.is_loopback() &&
                           os::is_machine_name(host_and_port_of(rendezvous).host);
  const Place place{rendezvous, address, is_own_name};
  if (roster.settings.rank == 0) {
    gather(place, roster);
  } else {
    join(place, roster);
  }
  return roster;
}

Roster meet(Settings settings, const AllGather& all_gather, const std::string& own_name) {
  Roster roster = start_roster(std::move(settings));
  if (!own_name.empty() && !roster.settings.token.empty()) {
    try {
      const std::optional<Address> interface = Address::of_interface(own_name);
      listen_beside(interface ? *interface : Address::tcp(own_name, 0), roster);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the others see that it has no port.
    }
  }
  const std::vector<std::string> records =
      all_gather(bytes_of(roster.members[roster.settings.rank]));
  require(records.size() == roster.members.size(), "expected a record of each rank");
  for (std::size_t rank = 0; rank < records.size(); ++rank) {
    if (records[rank].size() != sizeof(Member)) {
      fail(ErrorCode::runtime, "version mismatch: rank ", rank, " has another transduct");
    }
    std::memcpy(&roster.members[rank], records[rank].data(), sizeof(Member));
  }
  return roster;
}

}  // namespace transduct::detail::comm
