// The state machine under test: the ranks of a scenario, each running the library on a fiber, and the
// transitions between their states. A process has one Simulator and never destroys it.
//
// A rank's step ends after each signal that it writes, and when it blocks on a missing signal. The signal is
// undone and delivered by a separate transition; all other writes of the step are visible immediately. So
// each write happens as early, and each read as late, as the signals allow, which exposes any race between
// them. The other remote writes of the faulty rank are also deferred, because it may stall between a check
// and the write that depends on it.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "actor.hpp"
#include "fiber.hpp"
#include "memory_snapshot.hpp"
#include "moe/context.hpp"

namespace model_checker {

struct Transition {
  enum Kind {
    step,
    deliver,
    crash,
    time_out,     // for all blocked ranks except the faulty rank
    all_time_out  // for the faulty rank too: it runs, but its writes are not delivered
  };

  Kind kind;
  int rank = -1;
  int peer = -1;  // for `deliver`: receives the oldest pending write from `rank`
};

class Simulator final : public SchedulerHooks {
  enum class Status : uint8_t { ready, waiting, finished, dead };
  struct RankState {
    Status status = Status::ready;
    bool is_timed_out = false;  // its clock jumps past the timeout when it resumes
    uint64_t history_hash = 0;  // of everything that it has sent and observed
  };
  // Undelivered writes. Delivery is FIFO for each pair of ranks.
  struct PendingWrite {
    int source_rank;
    int target_rank;
    std::string_view label;
    std::vector<std::pair<MemorySnapshot::Change, uint64_t>> words;
  };
  static constexpr int kResumed = -1;
  struct State {
    std::vector<RankState> ranks;
    std::vector<std::shared_ptr<const PendingWrite>> pending_writes{};
    int timeout_count = 0;  // during the stall; kResumed once the faulty rank has resumed
  };

 public:
  struct Snapshot {
    State state;
    MemorySnapshot::Checkpoint checkpoint;
    size_t schedule_length;
  };

  explicit Simulator(const Scenario& scenario);
  static Simulator& get_instance();

  // The enabled steps and deliveries.
  std::vector<Transition> get_transitions() const;
  // The enabled faults. A timeout is enabled only if no rank but the faulty one can make progress.
  std::vector<Transition> get_fault_transitions() const;
  void apply_transition(Transition transition);
  bool is_finished() const;

  // Equal for states with the same heaps, pending writes and history hashes. It does not depend on whether a
  // rank has polled a missing signal.
  uint64_t get_state_hash() const;
  Snapshot save() const { return {state_, memory_.get_checkpoint(), schedule_.size()}; }
  void restore(const Snapshot& snapshot);

  void record_event(uint64_t event) override;
  RankSet get_masked_ranks() const override;
  // Prints the schedule and the violation, and exits the process.
  [[noreturn]] void report_violation(std::string_view kind, const std::string& detail) override;

  // Called by stubs.cpp.
  void register_context(const tokenferry::moe::Context& context) { contexts_[context.peers.rank] = &context; }
  int64_t now_ns() const { return *clocks_ns_[running_rank_]; }
  void back_off(bool first, int64_t waited_ns);
  bool is_blocked(int rank) const {
    return rank != scenario_.faulty_rank && scenario_.fault_kind != FaultKind::cascading_timeout;
  }
  bool is_dead(int rank) const { return state_.ranks[rank].status == Status::dead; }
  void handle_segfault(void* address);

 private:
  struct ScheduleEntry {
    Transition transition;
    int round;
    std::string_view label;
    uint64_t value;
  };

  void track_memory();
  void wake_all(RankSet timed_out_ranks);
  static std::string format_entry(const ScheduleEntry& entry);
  void run_step(int rank);
  bool defer_writes(int rank, const std::vector<MemorySnapshot::Change>& changes);
  const char* get_signal_name(int peer, const void* word) const;
  void deliver_write(int rank, int peer);
  bool can_step(int rank) const;
  std::span<std::byte> get_heap(int rank) const;

  const Scenario& scenario_;
  MemorySnapshot memory_;
  std::deque<Fiber> fibers_;
  std::vector<std::unique_ptr<Actor>> actors_;
  std::vector<std::unique_ptr<int64_t>> clocks_ns_;  // in the fibers' memory, like the actors
  std::vector<const tokenferry::moe::Context*> contexts_;
  State state_;
  std::vector<ScheduleEntry> schedule_;
  int running_rank_ = -1;
  bool backed_off_ = false;  // since the running rank was resumed
};

}  // namespace model_checker
