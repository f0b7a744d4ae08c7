// Root-cause analysis of stalls and failures. A rank in a long wait publishes which peer it waits for, so
// that the other ranks can distinguish a failed rank from one that is only blocked by it.
#pragma once

#include <mutex>
#include <set>
#include <string>

#include "fault/status_table.hpp"
#include "tokenferry/bootstrap.hpp"

namespace tokenferry::internal {

class FailureDetector {
 public:
  // The last rank in a chain of wait-for dependencies.
  struct RootCause {
    AbortStatus abort_status;
    bool is_cycle = false;  // the chain ends in a cycle, and `abort_status` names a rank in it
  };

  FailureDetector(std::shared_ptr<StatusTable> status_table, GroupOptions options)
      : status_table_(std::move(status_table)), options_(std::move(options)) {}

  StatusTable& status_table() const { return *status_table_; }

  // These two implement the WaitPolicy functions of the same names; see kernel/detail/wait.hpp.
  void report_stall(const StallReport& stall, int64_t previous_waited_ns);
  bool is_blocked(int peer, int64_t waited_ns) const;

  // Whether another rank is in a long wait, or was within about a second.
  bool is_any_peer_stalled() const;

  // Follows the peers' published statuses from `abort_status`, the outcome of a wait that lasted `waited_ns`.
  RootCause find_root_cause(AbortStatus abort_status, int64_t waited_ns) const;
  // A predicate such as "waits for rank 2 in combine" for an error message, or an empty string.
  std::string describe_late_peer(int peer, int64_t waited_ns) const;

  // Publishes why a call of this rank failed. Only the first failure is kept.
  void report_failure(AbortStatus failure);
  void mark_timed_out(int peer);
  // Called after a collective call has completed on all ranks.
  void clear_failures();
  void report_close();

  void warn(const std::string& message) const;

  bool is_dead_or_closed(int peer) const;
  // Whether `peer` has published that it closed the group.
  bool has_closed(int peer) const;
  // Whether mark_timed_out(peer) was called since the last clear_failures().
  bool has_timed_out(int peer) const;

 private:
  struct RankStatus {
    StallReport stall;
    int64_t stall_age_ns;  // at the time of publication
    AbortStatus failure;
    int64_t failure_age_ns;
    bool closed;
  };

  std::optional<StallReport> get_recent_stall(int peer, int64_t max_age_ns) const;
  void publish_status();
  void warn_about_stall(const StallReport& stall) const;

  std::shared_ptr<StatusTable> status_table_;
  GroupOptions options_;
  mutable std::mutex mutex_;
  RankStatus local_status_{};
  int64_t stalled_at_ns_ = 0;
  int64_t failed_at_ns_ = 0;
  std::set<int> timed_out_peers_;
};

}  // namespace tokenferry::internal
