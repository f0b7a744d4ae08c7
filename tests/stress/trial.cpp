// The launcher side of a trial: starts the ranks, controls the victim and checks how each rank exited.
#include "trial.hpp"

#include <csignal>

#include "assertions.hpp"
#include "trial_rank.hpp"

namespace tokenferry::stress {
namespace {

constexpr double kTrialTimeoutSeconds = 40;

// Kills or resumes the stopped victim when the plan's condition holds.
void control_stopped_victim(const TrialPlan& plan, SharedState& state, ProcessGroup& processes) {
  const int survivor_count = plan.pattern.ranks - 1;
  int exited_count = 0;
  int error_count = 0;
  for (int rank = 0; rank < plan.pattern.ranks; ++rank) {
    exited_count += processes[rank].has_exited() ? 1 : 0;
    error_count += state.ranks.at(rank).error_ns != 0 ? 1 : 0;
  }
  if (plan.fault == FaultType::stop && exited_count == survivor_count)
    processes[plan.injection.victim].send_signal(SIGKILL);
  if ((plan.fault == FaultType::pause && get_steady_ns() >= state.fault_ns + plan.pause_ns) ||
      (plan.fault == FaultType::late_resume && error_count >= (plan.resumes_early ? 1 : survivor_count))) {
    state.victim_resumed = true;
    processes[plan.injection.victim].send_signal(SIGCONT);
  }
}

// A victim that resumes early enough may join the shrunk group, but all ranks must agree on its membership.
void assert_same_membership(const TrialPlan& plan, const SharedState& state) {
  unsigned finished_mask = 0;
  for (int rank = 0; rank < plan.pattern.ranks; ++rank) {
    if (state.ranks.at(rank).member_mask != 0) finished_mask |= 1U << rank;
  }
  for (const SharedState::Rank& rank : state.ranks)
    assert_true(rank.member_mask == 0 || rank.member_mask == finished_mask,
                "the ranks finished in different groups");
}

}  // namespace

void run_trial(const TrialPlan& plan, SharedState& state) {
  ProcessGroup processes(plan.format_description(), plan.pattern.ranks, kPaths.at(plan.path),
                         plan.timeout_seconds,
                         [&](const Bootstrap& bootstrap) { run_trial_rank(plan, state, bootstrap); });
  ChildProcess& victim = processes[plan.injection.victim];
  processes.wait_for_exit(kTrialTimeoutSeconds, [&] {
    if (!state.victim_resumed) state.fault_stage = state.ranks.at(plan.injection.victim).stage.load();
    state.victim_exited = victim.has_exited();
    if (victim.poll() == ChildProcess::State::stopped) control_stopped_victim(plan, state, processes);
  });
  const bool fatal = plan.fault == FaultType::kill || plan.fault == FaultType::stop;
  for (int rank = 0; rank < plan.pattern.ranks; ++rank) {
    const bool expect_killed = (rank == plan.injection.victim && fatal) || rank == plan.second_victim;
    assert_true((processes[rank].poll() == ChildProcess::State::killed) == expect_killed,
                "rank {} has an unexpected exit status", rank);
  }
  assert_same_membership(plan, state);
}

}  // namespace tokenferry::stress
