// What torchrun and mpirun tell a process about its job.
#include <unistd.h>

#include <charconv>
#include <cstdlib>

#include "comm/rendezvous/rendezvous.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::detail::comm {
namespace {

struct Launcher {
  const char* rank;
  const char* size;
  const char* local_size;
  const char* job;     ///< Differs between the jobs on one host.
  const char* secret;  ///< Known only to the job.
};

// torchrun comes first, because mpirun may have started it.
constexpr Launcher launchers[] = {
    {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_RUN_ID"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE",
     "OMPI_MCA_orte_precondition_transports"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "PMI_JOBID", "TRANSDUCT_TOKEN"},
};

int number(const char* name) {
  const std::string text = variable(name);
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc() && *end == '\0', name, " must be an integer, not '", text, "'");
  return value;
}

std::string rendezvous_of(const Launcher& launcher) {
  if (std::string chosen = variable("TRANSDUCT_RENDEZVOUS"); !chosen.empty()) return chosen;
  if (variable(launcher.local_size) == variable(launcher.size)) {
    const std::string job = variable(launcher.job);
    return "/transduct/" + (job.empty() ? "children of " + std::to_string(getppid()) : job);
  }
  require(!variable("MASTER_ADDR").empty(),
          "the ranks may be on several hosts: set TRANSDUCT_RENDEZVOUS to tcp://host:port, or "
          "MASTER_ADDR and MASTER_PORT");
  // PyTorch's store listens on the port itself.
  const long port = number("MASTER_PORT") + 1L;
  return "tcp://" + variable("MASTER_ADDR") + ':' + std::to_string(port);
}

}  // namespace

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string read_environment(Settings& settings) {
  for (const Launcher& launcher : launchers) {
    if (variable(launcher.rank).empty()) continue;
    settings.rank = number(launcher.rank);
    settings.size = number(launcher.size);
    if (settings.token.empty()) settings.token = variable("TRANSDUCT_TOKEN");
    // torchrun's run id is "none" unless one was given.
    const std::string secret = variable(launcher.secret);
    if (settings.token.empty() && secret != "none") settings.token = secret;
    return rendezvous_of(launcher);
  }
  fail(ErrorCode::invalid_argument,
       "no rank in the environment (RANK, OMPI_COMM_WORLD_RANK or PMI_RANK): start the program "
       "with torchrun or mpirun, or give rank, size and rendezvous");
}

}  // namespace transduct::detail::comm
