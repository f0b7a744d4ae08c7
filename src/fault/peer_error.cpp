// Turns the failure causes that a wait recorded into an exception and its message.
#include "fault/peer_error.hpp"

#include <algorithm>
#include <format>
#include <set>

#include "base/text.hpp"
#include "tokenferry/error.hpp"

namespace tokenferry::internal {
namespace {

// `awaited_peer` is either the failed rank or a rank that the failed rank blocked.
struct FailureRecord {
  FailureDetector::RootCause root_cause;
  int awaited_peer;
  bool peer_aborted;
};

std::string describe_failure(const FailureRecord& record, const WaitContext& wait_context) {
  const AbortStatus abort_status = record.root_cause.abort_status;
  const std::string subject = std::format("rank {}", abort_status.failed_rank);
  switch (abort_status.cause) {
    case FailureCause::closed:
      return subject + " has closed the group, heap or exchange";
    case FailureCause::dead:
      return subject + " has died";
    case FailureCause::transfer_failed:
      return subject + " had a transfer fail";
    case FailureCause::device_failed:
      return subject + " had a CUDA error: a kernel faulted, or could not be launched";
    case FailureCause::concurrent_calls:
      return subject +
             " ran a graph of this exchange concurrently with another graph or call: replay them on one "
             "stream, with no call in flight";
    case FailureCause::invalid_graph:
      return subject +
             " replayed a graph that has been invalidated, for example by unmasking a rank: capture it again";
    case FailureCause::late: {
      const std::string detail = wait_context.failure_detector->describe_late_peer(abort_status.failed_rank,
                                                                                   wait_context.timeout_ns());
      const std::string predicate = record.peer_aborted ? " timed out"
                                                        : std::format(" did not arrive within {:g} s",
                                                                      wait_context.options.timeout.count());
      return subject + predicate + (detail.empty() ? "" : " (it " + detail + ')');
    }
    default:
      return subject + " was interrupted";
  }
}

std::string_view describe_fault(Status fault) {
  switch (fault) {
    case Status::misaligned_atomic:
      return "a misaligned atomic";
    case Status::remote_access_error:
      return "a wrong key, or a range outside the peer's heap";
    case Status::local_protection_error:
      return "a source or destination that it cannot reach";
    default:
      return "a malformed descriptor";
  }
}

}  // namespace

std::string_view name(Operation operation) {
  constexpr std::array kNames{"dispatch",
                              "combine",
                              "notify_dispatch",
                              "redispatch",
                              "the backward pass of dispatch",
                              "the backward pass of combine",
                              "barrier",
                              "wait",
                              "a transfer",
                              "shrink"};
  return kNames.at(static_cast<size_t>(operation));
}

std::string format_call(std::string_view call, uint64_t round) {
  return round > 0 ? std::format("{} in round {}", call, round) : std::string(call);
}

std::exception_ptr make_peer_error(std::span<const AbortStatus> failure_causes,
                                   const std::string& call_description, const WaitContext& wait_context,
                                   Status fault) {
  std::vector<FailureRecord> records;
  for (int rank = 0; rank < std::ssize(failure_causes); ++rank) {
    const AbortStatus abort_status = failure_causes[rank];
    if (abort_status.cause == FailureCause::none) continue;
    const FailureDetector::RootCause root_cause =
        wait_context.failure_detector->find_root_cause(abort_status, wait_context.timeout_ns());
    const bool is_still_awaited =
        abort_status.cause == FailureCause::late && abort_status.failed_rank == rank;
    records.push_back({root_cause, rank, !is_still_awaited});
  }
  // Ranks in a wait-for cycle are reported only if there is no other root cause.
  const auto is_cycle = [](const FailureRecord& record) { return record.root_cause.is_cycle; };
  if (!std::ranges::all_of(records, is_cycle)) std::erase_if(records, is_cycle);
  // Failures that this rank observed directly take precedence over those that peers reported.
  std::ranges::sort(records, {}, [](const FailureRecord& record) {
    return std::pair(record.awaited_peer != record.root_cause.abort_status.failed_rank, record.awaited_peer);
  });

  std::set<int> failed_ranks;
  std::vector<std::string> clauses;
  bool all_timeouts = true;
  for (const FailureRecord& record : records) {
    const AbortStatus abort_status = record.root_cause.abort_status;
    if (!failed_ranks.insert(abort_status.failed_rank).second) continue;
    wait_context.failure_detector->report_failure(abort_status);
    if (abort_status.cause == FailureCause::late && !record.root_cause.is_cycle)
      wait_context.failure_detector->mark_timed_out(abort_status.failed_rank);
    all_timeouts = all_timeouts && abort_status.cause == FailureCause::late;
    const bool is_indirect = record.peer_aborted && record.awaited_peer != abort_status.failed_rank;
    clauses.push_back(describe_failure(record, wait_context) +
                      (is_indirect ? std::format(", so rank {} aborted", record.awaited_peer) : ""));
  }
  std::string message = join_clauses(clauses);
  if (fault != Status::ok) {
    add_clause(message, std::format("this rank posted {} (error {:#x})", describe_fault(fault),
                                    static_cast<int>(fault)));
  }
  const std::vector<int> ranks(failed_ranks.begin(), failed_ranks.end());
  message = call_description + " failed: " + message;
  return all_timeouts ? std::make_exception_ptr(Timeout(message, ranks))
                      : std::make_exception_ptr(PeerError(message, ranks));
}

}  // namespace tokenferry::internal
