// One trial of the fault-injection test.
#pragma once

#include <atomic>

#include "trial_plan.hpp"

namespace tokenferry::stress {

// State shared by a trial's launcher and ranks. Timestamps come from get_steady_ns(); 0 means not yet set.
struct SharedState {
  struct Rank {
    std::atomic<Stage> stage = Stage::group;
    std::atomic<int64_t> error_ns = 0;  // of the first error, or the end of the step that masked
    std::atomic<bool> is_bootstrap_error = false;
    std::atomic<bool> shrinking = false;
    // Time from the error to the last new exchange, or with masking from the fault to the step that masked.
    std::atomic<int64_t> recovery_ns = 0;
    std::atomic<unsigned> member_mask = 0;  // the ranks of the shrunk group in which this rank finished
  };

  std::array<Rank, 5> ranks;
  std::atomic<int64_t> fault_ns = 0;
  std::atomic<int64_t> second_fault_ns = 0;
  std::atomic<Stage> fault_stage = Stage::group;
  std::atomic<bool> victim_resumed = false;
  std::atomic<bool> victim_exited = false;
  std::atomic<int64_t> last_step = INT64_MAX;
};

// Throws if the library violates one of its fault-handling guarantees.
void run_trial(const TrialPlan& plan, SharedState& state);

}  // namespace tokenferry::stress
