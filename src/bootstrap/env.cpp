// Detects the launcher, and implements the client of the all-gather that `tokenferry run` serves. The server
// is python/tokenferry/_cli/rendezvous.py.
//
// A rank connects and sends "SECRET RANK LENGTH\n", followed by its bytes. Whenever a rank's state changes,
// the server responds with one character per rank: '+' joined, '.' not yet joined, 'x' exited. The gathered
// bytes follow the response that is all '+'.
#include <charconv>
#include <cstdlib>
#include <format>
#include <string>

#include "base/posix.hpp"
#include "base/text.hpp"
#include "bootstrap/launchers.hpp"
#include "bootstrap/local_socket.hpp"
#include "tokenferry/error.hpp"
#include "tokenferry/kernel/detail/wait.hpp"

namespace tokenferry::bootstrap {
namespace {

int get_env_int(const char* name) {
  const std::string value = get_env(name);
  const char* end = value.data() + value.size();
  int parsed = 0;
  if (const auto result = std::from_chars(value.data(), end, parsed);
      result.ec != std::errc() || result.ptr != end) {
    throw std::invalid_argument(std::format("{} is \"{}\", but must be an integer", name, value));
  }
  return parsed;
}

// Throws an Error for the ranks whose character in `rank_states` is `state`, if there are any.
template <class Error>
void throw_for_ranks(const std::string& rank_states, char state, const std::string& predicate) {
  std::vector<int> ranks;
  std::string message;
  for (int rank = 0; rank < std::ssize(rank_states); ++rank) {
    if (rank_states[rank] != state) continue;
    ranks.push_back(rank);
    add_clause(message, std::format("rank {}{}", rank, predicate));
  }
  if (!ranks.empty()) throw Error("making a group failed: " + message, ranks);
}

struct LauncherGather {
  std::string address;
  std::string secret;
  int rank;
  int size;
  GroupOptions options;

  void operator()(std::span<const std::byte> local, std::span<std::byte> all) const try {
    const LocalSocket launcher = LocalSocket::connect(address);
    const std::string request = std::format("{} {} {}\n", secret, rank, local.size());
    launcher.send(std::as_bytes(std::span(request)));
    launcher.send(local);

    const auto start = std::chrono::steady_clock::now();
    std::string rank_states(size, '.');
    rank_states.at(rank) = '+';
    const auto receive = [&](std::span<std::byte> bytes) {
      while (!(bytes = launcher.receive(bytes, kProbeIntervalNs / 1'000'000)).empty()) {
        if (options.interrupted && options.interrupted()) throw Interrupted("making a group was interrupted");
        if (std::chrono::steady_clock::now() - start < options.timeout) continue;
        throw_for_ranks<Timeout>(rank_states, '.',
                                 std::format(" did not arrive within {:g} s", options.timeout.count()));
        throw std::system_error(ETIMEDOUT, std::generic_category());
      }
    };
    do {
      std::string response(size, '.');
      receive(std::as_writable_bytes(std::span(response)));
      rank_states = response;
      throw_for_ranks<PeerError>(rank_states, 'x', " has exited");
    } while (rank_states.contains('.'));
    receive(all);
  } catch (const std::system_error& error) {
    throw std::runtime_error(std::format(
        "rank {} cannot reach the `tokenferry run` that TOKENFERRY_LAUNCHER names, or was refused by it: {}",
        rank, error.what()));
  }
};

// The environment variables in which another launcher gives the job size and rank, and the advice to print if
// they contradict what from_env detected.
struct LauncherVariables {
  const char* size;
  const char* rank;
  const char* remedy;
};

constexpr LauncherVariables kTorchrun{
    "WORLD_SIZE", "RANK",
    "only Python's from_env joins the ranks of torchrun, so start this program "
    "directly with mpirun, `srun --mpi=pmix` or `tokenferry run`"};
constexpr LauncherVariables kMpich{
    "PMI_SIZE", "PMI_RANK",
    "it does not support the PMI of MPICH and `srun --mpi=pmi2`, so start the job with "
    "Open MPI's mpirun, `srun --mpi=pmix` or `tokenferry run`"};
constexpr LauncherVariables kOpenMpi{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK",
                                     "let mpirun's PMIX_ variables reach this process"};
constexpr LauncherVariables kSlurm{"SLURM_STEP_NUM_TASKS", "SLURM_PROCID",
                                   "start the job with `srun --mpi=pmix`"};

void check_launcher_variables(const LauncherVariables& launcher, const Bootstrap& bootstrap) {
  if (get_env(launcher.size).empty()) return;
  for (const auto& [name, value] :
       {std::pair(launcher.size, bootstrap.size), {launcher.rank, bootstrap.rank}}) {
    if (get_env(name).empty() || get_env_int(name) == value) continue;
    throw std::invalid_argument(
        std::format("{} is {}, but from_env detected rank {} of {}: {}, or make the group from an all-gather",
                    name, get_env_int(name), bootstrap.rank, bootstrap.size, launcher.remedy));
  }
}

}  // namespace

Bootstrap from_env(const GroupOptions& options) {
  if (const std::string address = get_env("TOKENFERRY_LAUNCHER"); !address.empty()) {
    const int rank = get_env_int("TOKENFERRY_RANK");
    const int size = get_env_int("TOKENFERRY_SIZE");
    return {rank, size, LauncherGather{address, get_env("TOKENFERRY_SECRET"), rank, size, options}};
  }
  // If each rank assumed that it was a job of size 1, the results would be silently wrong.
  const bool has_pmix = !get_env("PMIX_RANK").empty();
  // Ranks of mpirun inherit the variables of the srun that started its daemons, which do not apply to them.
  const bool check_slurm = !has_pmix || get_env("PMIX_NAMESPACE").starts_with("slurm.");
  const auto validate = [check_slurm](Bootstrap bootstrap) {
    for (const LauncherVariables& launcher : {kTorchrun, kMpich, kOpenMpi})
      check_launcher_variables(launcher, bootstrap);
    if (check_slurm) check_launcher_variables(kSlurm, bootstrap);
    return bootstrap;
  };
  if (!has_pmix) return validate({});
  // Validate before connecting if possible: Open MPI 5's mpirun can hang when it kills a connecting rank.
  if (const char* size = check_slurm ? kSlurm.size : kOpenMpi.size; !get_env(size).empty()) {
    // A job of size 1 needs no PMIx, so it also runs where PMIx is not installed.
    if (validate({get_env_int("PMIX_RANK"), get_env_int(size), {}}).size == 1) return {};
  }
  return validate(from_pmix(options));
}

}  // namespace tokenferry::bootstrap
