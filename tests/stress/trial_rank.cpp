// The rank side of a trial: runs the workload, checks the errors and recovers.
#include "trial_rank.hpp"

#include <csignal>
#include <numeric>

#include "assertions.hpp"
#include "resource_usage.hpp"
#include "tokenferry/support.hpp"

namespace tokenferry::stress {
namespace {

// Exceeds the lead that any rank can have over another, so that all ranks see last_step before they pass it.
constexpr int64_t kExtraSteps = 4;

// Schedules `signal` for this process after `delay_ns`, and stores the delivery time in `due_ns`.
void set_timer(int signal, int64_t delay_ns, std::atomic<int64_t>& due_ns) {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = signal;
  timer_t timer{};
  check_syscall(::timer_create(CLOCK_MONOTONIC, &event, &timer), "timer_create");
  due_ns = get_steady_ns() + delay_ns;
  const itimerspec expiry{{}, {due_ns / 1'000'000'000, due_ns % 1'000'000'000}};
  check_syscall(::timer_settime(timer, TIMER_ABSTIME, &expiry, nullptr), "timer_settime");
}

bool has_passed(int64_t time_ns) { return time_ns != 0 && time_ns <= get_steady_ns(); }

class TrialRank {
 public:
  TrialRank(const TrialPlan& plan, SharedState& state, int rank)
      : plan_(plan),
        state_(state),
        rank_(rank),
        rank_state_(state.ranks.at(rank)),
        original_ranks_(plan.pattern.ranks) {
    std::iota(original_ranks_.begin(), original_ranks_.end(), 0);
  }

  void run(const Bootstrap& bootstrap, const ResourceUsage& before) {
    try {
      enter_stage(Stage::group);
      group_ = std::make_unique<Group>(bootstrap,
                                       GroupOptions{std::chrono::duration<double>(plan_.timeout_seconds)});
      enter_stage(Stage::exchange);
      make_exchange();
      if (plan_.recovery == Recovery::mask && plan_.fault != FaultType::pause) return run_with_masking();
      while (workload_->step_count() < state_.last_step) {
        if (plan_.fault == FaultType::pause && is_victim() && state_.victim_resumed) schedule_last_step();
        workload_->run_step();
      }
      assert_true(workload_->masked_ranks().empty(), "unexpected masked ranks: {}",
                  format_list(workload_->masked_ranks()));
    } catch (const PeerError& error) {
      assert_true(plan_.fault != FaultType::pause && plan_.recovery != Recovery::mask, "unexpected error: {}",
                  error.what());
      handle_error(error);
      assert_no_new_files(before);
      if (plan_.has_shrink()) recover_by_shrinking();
      if (plan_.fault == FaultType::late_resume && !is_victim()) check_late_writes();
    }
  }

 private:
  bool is_victim() const { return rank_ == plan_.injection.victim; }
  bool is_member(int rank) const { return std::ranges::count(original_ranks_, rank) > 0; }

  void enter_stage(Stage stage) {
    rank_state_.stage = stage;
    const InjectedFault& injection = plan_.injection;
    if (!is_victim() || stage != injection.stage ||
        (stage == Stage::rounds && call_count_++ != injection.call_index))
      return;
    set_timer(plan_.fault == FaultType::kill ? SIGKILL : SIGSTOP, injection.delay_ns, state_.fault_ns);
  }

  void make_exchange() {
    TestPattern pattern = plan_.pattern;
    pattern.ranks = group_->size();
    pattern.seed += uint64_t{1'000'000} * failed_workloads_.size();
    workload_ = std::make_unique<Workload>(*group_, pattern, plan_.make_options(pattern, rank_),
                                           plan_.call_mode, [this] { enter_stage(Stage::rounds); });
  }

  void schedule_last_step() {
    int64_t unset = INT64_MAX;
    state_.last_step.compare_exchange_strong(unset, workload_->step_count() + kExtraSteps);
  }

  // Asserts that `ranks`, numbered in the current group, are victims. The victim itself is exempt, since a
  // stopped rank cannot identify the root cause.
  void assert_victims(const std::vector<int>& ranks, const std::string& description) {
    if (rank_state_.error_ns == 0) rank_state_.error_ns = get_steady_ns();
    assert_true(has_passed(state_.fault_ns), "failure before the fault was injected: {}", description);
    const auto is_failed_victim = [&](int rank) {
      return original_ranks_.at(rank) == plan_.injection.victim ||
             (original_ranks_.at(rank) == plan_.second_victim && has_passed(state_.second_fault_ns));
    };
    assert_true(is_victim() || (!ranks.empty() && std::ranges::all_of(ranks, is_failed_victim)),
                "failure attributed to the wrong ranks: {}", description);
  }

  void handle_error(const PeerError& error) {
    rank_state_.is_bootstrap_error = dynamic_cast<const BootstrapError*>(&error) != nullptr;
    assert_victims(error.ranks(), error.what());
    if (workload_) workload_->poison_buffers();
    failed_workloads_.push_back(std::move(workload_));
  }

  // The survivors keep running rounds while a resumed victim makes its late writes.
  void run_with_masking() {
    for (int64_t steps_since_resume = 0;
         workload_->step_count() < state_.last_step && steps_since_resume < kExtraSteps;) {
      if (is_victim() && state_.victim_resumed) ++steps_since_resume;
      workload_->run_step();
      if (workload_->masked_ranks().empty()) continue;
      assert_victims(workload_->masked_ranks(),
                     std::format("masked ranks {}", format_list(workload_->masked_ranks())));
      if (rank_state_.recovery_ns == 0) rank_state_.recovery_ns = rank_state_.error_ns - state_.fault_ns;
      if (!is_victim() && (plan_.fault != FaultType::late_resume || state_.victim_exited))
        schedule_last_step();
    }
    assert_true(is_victim() || !workload_->masked_ranks().empty(), "the victim was not masked");
  }

  // Returns false if this rank is excluded from the new group.
  bool try_shrink() {
    try {
      rank_state_.shrinking = true;
      *group_ = group_->shrink();
      rank_state_.shrinking = false;
    } catch (const PeerError& error) {
      assert_true(is_victim(), "shrink failed on a survivor: {}", error.what());
      return false;
    }
    std::vector<int> remaining;
    for (const int former : group_->former_ranks()) remaining.push_back(original_ranks_.at(former));
    original_ranks_ = remaining;
    assert_true(original_ranks_.at(group_->rank()) == rank_,
                "former_ranks does not map this rank to its previous rank");
    return true;
  }

  // Shrinks until a group without dead ranks has run kExtraSteps steps.
  void recover_by_shrinking() {
    assert_true(group_ != nullptr, "the victim created its group, but this rank did not");
    if (rank_ == plan_.second_victim) set_timer(SIGKILL, plan_.second_delay_ns, state_.second_fault_ns);
    while (try_shrink()) {
      try {
        make_exchange();
        rank_state_.recovery_ns = get_steady_ns() - rank_state_.error_ns;
        while (workload_->step_count() < kExtraSteps || is_member(plan_.second_victim)) workload_->run_step();
        for (const int member : original_ranks_) rank_state_.member_mask |= 1U << member;
        return;
      } catch (const PeerError& error) {
        assert_true(is_member(plan_.second_victim), "unexpected error in the new group: {}", error.what());
        handle_error(error);
      }
    }
  }

  // Checks that a resumed victim's late writes corrupt no memory that this rank has reused or freed.
  void check_late_writes() {
    const std::unique_ptr<Workload>& failed = failed_workloads_.front();
    const uint64_t choice = plan_.pattern.hash_seed(-4, rank_) % 4;
    if (failed && choice <= 1) failed->release_exchange();
    if (failed && choice == 0) failed->release_results();
    while (!state_.victim_exited) sleep_poll_interval();
    if (failed) failed->assert_poison_intact();
    if (workload_) workload_->verify_retained_results();
  }

  const TrialPlan& plan_;
  SharedState& state_;
  int rank_;
  SharedState::Rank& rank_state_;
  int call_count_ = 0;
  std::vector<int> original_ranks_;  // the original rank of each member of the current group
  std::unique_ptr<Group> group_;
  std::unique_ptr<Workload> workload_;
  std::vector<std::unique_ptr<Workload>> failed_workloads_;  // one per error; null for an error during setup
};

}  // namespace

void run_trial_rank(const TrialPlan& plan, SharedState& state, const Bootstrap& bootstrap) {
  if (kPaths.at(plan.path).transport == std::string_view("ucx")) probe_dependencies();  // UCX stays loaded
  const ResourceUsage before;
  wait_for_all_ranks(bootstrap);
  TrialRank(plan, state, bootstrap.rank).run(bootstrap, before);
  assert_no_leaks(before);
}

}  // namespace tokenferry::stress
