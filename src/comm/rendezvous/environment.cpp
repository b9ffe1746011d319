// What torchrun, mpirun and srun tell a process about its job.
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <fstream>

#include "comm/rendezvous/rendezvous.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::comm {
namespace {

/// A job, as its launcher describes it.
struct Launch {
  int rank = 0;
  int size = 0;
  bool on_one_host = false;
  std::string name;         ///< The name differs between the jobs on one host.
  std::string secret = {};  ///< Only the job's processes know the secret.
  // Where rank 0 can listen if MASTER_ADDR and MASTER_PORT do not say.
  std::string first_host = {};
  long port = 0;
};

bool is_set(const char* name) { return !variable(name).empty(); }

template <class Integer = int>
Integer number(const char* name) {
  const std::string text = variable(name);
  Integer value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc() && *end == '\0', name, " must be an integer, not '", text, "'");
  return value;
}

/// Whether a process was started with the variable `name`.
bool started_with(pid_t process, const std::string& name) {
  std::ifstream entries("/proc/" + std::to_string(process) + "/environ");
  for (std::string entry; std::getline(entries, entry, '\0');) {
    if (entry.starts_with(name + '=')) return true;
  }
  return false;
}

pid_t parent_of(pid_t process) {
  std::ifstream status("/proc/" + std::to_string(process) + "/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("PPid:")) return std::stoi(line.substr(line.find(':') + 1));
  }
  return 0;
}

/// Returns a name for the job, made from the ID of the process that gave the ranks their
/// `rank_variable`. That process is the parent, unless each rank runs inside a script of its own.
std::string launcher_name(const char* rank_variable) {
  pid_t launcher = getppid();
  while (started_with(launcher, rank_variable)) launcher = parent_of(launcher);
  return "children of " + std::to_string(launcher);
}

/// The variables of a launcher that counts the ranks on each host.
struct Variables {
  const char* rank;
  const char* size;
  const char* local_size;
  const char* job;
  const char* secret;
};

constexpr Variables torchrun{"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT",
                             "TORCHELASTIC_RUN_ID"};
constexpr Variables open_mpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                             "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE",
                             "OMPI_MCA_orte_precondition_transports"};
/// MPICH's launcher sets no PMI_JOBID, though others that speak PMI do.
constexpr Variables mpich{"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "PMI_JOBID",
                          "TRANSDUCT_TOKEN"};

Launch launch_of(const Variables& names) {
  // torchrun's run id is "none" unless one was given.
  const std::string secret = variable(names.secret);
  return {.rank = number(names.rank),
          .size = number(names.size),
          .on_one_host = variable(names.local_size) == variable(names.size),
          .name = is_set(names.job) ? variable(names.job) : launcher_name(names.rank),
          .secret = secret != "none" ? secret : ""};
}

/// Returns the first name in a Slurm list such as "gpu[03-05,9]-ib,cpu1".
std::string first_host_of(const std::string& list) {
  std::string host;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    const std::size_t close = list.find(']', at);
    require(close != std::string::npos, "SLURM_STEP_NODELIST is no list of hosts: '", list, "'");
    host += list.substr(at + 1, list.find_first_of(",-]", at) - (at + 1));
    at = close;
  }
  return host;
}

/// Whether srun started this process. A batch script and the shell of salloc also have a
/// SLURM_PROCID, and the whole job's SLURM_NTASKS, but no other ranks run beside them.
bool is_slurm_task() {
  constexpr std::uint32_t first_special_step = 0xfffffff0;
  return is_set("SLURM_PROCID") && is_set("SLURM_STEP_ID") && number<long>("SLURM_STEP_ID") >= 0 &&
         number<long>("SLURM_STEP_ID") < first_special_step;
}

Launch slurm_launch() {
  // A step may have only some of the job's tasks and hosts.
  const auto of_step = [](const char* own, const char* otherwise) {
    return number(is_set(own) ? own : otherwise);
  };
  // These ports lie below those that Linux gives out by itself. Each job gets a few, for its steps.
  constexpr long first_port = 15000, ports = 14000, ports_a_job = 16;
  const long job = number<long>("SLURM_JOB_ID"), step = number<long>("SLURM_STEP_ID");
  return {.rank = number("SLURM_PROCID"),
          .size = of_step("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
          .on_one_host = of_step("SLURM_STEP_NUM_NODES", "SLURM_NNODES") == 1,
          .name = "slurm " + std::to_string(job) + '.' + std::to_string(step),
          .first_host = first_host_of(variable("SLURM_STEP_NODELIST")),
          .port = first_port + (job * ports_a_job + step) % ports};
}

/// Returns the job of the innermost launcher: srun may start mpirun's daemons, and either may start
/// torchrun.
Launch find_launch() {
  // With --mpi=pmi2, srun sets PMI's variables too, but does not count the ranks on each host.
  const bool pmi_is_slurms = is_slurm_task() && !is_set(mpich.local_size) &&
                             variable(mpich.rank) == variable("SLURM_PROCID");
  const auto has_set = [](const Variables& names) {
    return is_set(names.rank) && is_set(names.size);
  };
  if (has_set(torchrun)) return launch_of(torchrun);
  if (has_set(open_mpi)) return launch_of(open_mpi);
  if (has_set(mpich) && !pmi_is_slurms) return launch_of(mpich);
  if (is_slurm_task()) return slurm_launch();
  for (const Variables& names : {torchrun, open_mpi, mpich}) {
    require(!is_set(names.rank), names.rank, " is set, but ", names.size, " is not");
  }
  fail(ErrorCode::invalid_argument,
       "no rank in the environment (RANK, OMPI_COMM_WORLD_RANK, PMI_RANK, or SLURM_PROCID with "
       "SLURM_STEP_ID): start the program with torchrun, mpirun or srun, or give rank, size and "
       "rendezvous");
}

std::string rendezvous_of(const Launch& launch) {
  if (is_set("TRANSDUCT_RENDEZVOUS")) return variable("TRANSDUCT_RENDEZVOUS");
  if (launch.on_one_host || launch.size == 1) return "/transduct/" + launch.name;
  const std::string host = is_set("MASTER_ADDR") ? variable("MASTER_ADDR") : launch.first_host;
  require(!host.empty() && (is_set("MASTER_PORT") || launch.port != 0),
          "the ranks may be on several hosts: set TRANSDUCT_RENDEZVOUS to tcp://host:port, or "
          "MASTER_ADDR and MASTER_PORT");
  // PyTorch's store listens on MASTER_PORT itself.
  const long port = is_set("MASTER_PORT") ? number("MASTER_PORT") + 1L : launch.port;
  return "tcp://" + host + ':' + std::to_string(port);
}

}  // namespace

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string read_environment(Settings& settings) {
  const Launch launch = find_launch();
  settings.rank = launch.rank;
  settings.size = launch.size;
  if (settings.token.empty()) settings.token = variable("TRANSDUCT_TOKEN");
  if (settings.token.empty()) settings.token = launch.secret;
  return rendezvous_of(launch);
}

}  // namespace transduct::detail::comm
