// Publishes this rank's stalls and failures, and traces those of its peers.
#include "fault/failure_detector.hpp"

#include <bit>
#include <format>
#include <iostream>
#include <ranges>

#include "fault/peer_error.hpp"
#include "tokenferry/kernel/detail/wait.hpp"

namespace tokenferry::internal {
namespace {

// Stall reports become less frequent as a wait continues, but the latest is always from its last quarter.
constexpr int64_t kMaxReportIntervalNs = 1'000'000'000;

// The maximum age of a report that was published during a wait of `waited_ns`. It excludes a peer that was
// suspended when the wait began.
int64_t get_max_age_in_wait_ns(int64_t waited_ns) { return waited_ns / 4 * 3; }
// The same for a peer that is still waiting.
int64_t get_max_age_if_waiting_ns(int64_t waited_ns) {
  return std::min(get_max_age_in_wait_ns(waited_ns), 3 * kMaxReportIntervalNs);
}

std::string format_seconds(int64_t ns) {
  return std::format("{:.{}f} s", static_cast<double>(ns) / 1e9, ns < 10 * kMaxReportIntervalNs ? 1 : 0);
}

}  // namespace

void FailureDetector::report_stall(const StallReport& stall, int64_t previous_waited_ns) {
  if (const std::lock_guard lock(mutex_);
      get_steady_ns() - stalled_at_ns_ >= std::min(stall.waited_ns / 4, kMaxReportIntervalNs)) {
    local_status_.stall = stall;
    stalled_at_ns_ = get_steady_ns();
    publish_status();
  }
  // Warns at `warn_after`, and again whenever the waiting time has doubled.
  const auto get_warning_level = [&](int64_t ns) {
    const double ratio = std::chrono::nanoseconds(ns) / options_.warn_after;
    return std::bit_width(static_cast<uint64_t>(std::min(ratio, 1e18)));
  };
  if (get_warning_level(stall.waited_ns) > get_warning_level(previous_waited_ns)) warn_about_stall(stall);
}

// A peer that is blocked by a third rank issues the warning about that rank itself.
void FailureDetector::warn_about_stall(const StallReport& stall) const {
  if (find_root_cause({FailureCause::late, stall.peer}, stall.waited_ns).abort_status.failed_rank !=
      stall.peer)
    return;
  const std::string detail = describe_late_peer(stall.peer, stall.waited_ns);
  warn(std::format("rank {} has waited {} for rank {} in {}{}; the timeout is {:g} s", status_table_->rank(),
                   format_seconds(stall.waited_ns), stall.peer,
                   format_call(name(stall.operation), stall.round),
                   detail.empty() ? "" : " (it " + detail + ')', options_.timeout.count()));
}

void FailureDetector::warn(const std::string& message) const {
  options_.warn ? options_.warn(message) : void(std::cerr << "tokenferry: " + message + '\n');
}

void FailureDetector::publish_status() {
  local_status_.stall_age_ns = get_steady_ns() - stalled_at_ns_;
  local_status_.failure_age_ns = get_steady_ns() - failed_at_ns_;
  status_table_->publish(Topic::rank_status, local_status_);
}

std::optional<StallReport> FailureDetector::get_recent_stall(int peer, int64_t max_age_ns) const {
  const auto entry = status_table_->read<RankStatus>(Topic::rank_status, peer);
  const bool is_recent =
      entry && entry->value.stall.waited_ns > 0 && entry->age_ns + entry->value.stall_age_ns < max_age_ns;
  return is_recent ? std::optional(entry->value.stall) : std::nullopt;
}

bool FailureDetector::is_any_peer_stalled() const {
  return std::ranges::any_of(std::views::iota(0, status_table_->size()), [&](int peer) {
    return peer != status_table_->rank() && get_recent_stall(peer, kMaxReportIntervalNs + kMaxStepNs);
  });
}

// The peer's wait may already have ended, but it still needs time to catch up.
bool FailureDetector::is_blocked(int peer, int64_t waited_ns) const {
  return get_recent_stall(peer, get_max_age_in_wait_ns(waited_ns)) &&
         !find_root_cause({FailureCause::late, peer}, waited_ns).is_cycle;
}

FailureDetector::RootCause FailureDetector::find_root_cause(AbortStatus abort_status,
                                                            int64_t waited_ns) const {
  std::set<int> visited;
  AbortStatus next = abort_status;
  std::optional<int> resumed_rank;
  int64_t shortest_wait_ns = waited_ns / 2;
  while (visited.insert(next.failed_rank).second) {
    const int rank = next.failed_rank;
    const auto entry = status_table_->read<RankStatus>(Topic::rank_status, rank);
    const AbortStatus failure = entry ? entry->value.failure : AbortStatus{};
    // A rank that aborted because of another rank is not the root cause, unless that failure is old.
    const bool is_propagated = entry && failure.cause != FailureCause::none && failure.failed_rank != rank &&
                               (failure.cause == FailureCause::dead ||
                                (entry->age_ns + entry->value.failure_age_ns) / 2 < waited_ns);
    const auto stall = next.cause == FailureCause::late
                           ? get_recent_stall(rank, get_max_age_if_waiting_ns(waited_ns))
                           : std::nullopt;
    if (next.cause >= FailureCause::interrupted) return {next};
    if (is_propagated) {
      next = failure;
    } else if (stall) {
      if (rank != status_table_->rank() && stall->waited_ns < shortest_wait_ns) {
        resumed_rank = rank;
        shortest_wait_ns = stall->waited_ns;
      }
      next.failed_rank = stall->peer;
    } else {
      return {next.cause == FailureCause::late && status_table_->is_dead(rank) &&
                      !(entry && entry->value.closed)
                  ? AbortStatus{FailureCause::dead, rank}
                  : next};
    }
  }
  // A rank that began its wait much later than this one was not waiting before: it has only just resumed.
  if (resumed_rank) return {{FailureCause::late, *resumed_rank}, true};
  return {next.failed_rank == status_table_->rank() ? abort_status : next, true};
}

std::string FailureDetector::describe_late_peer(int peer, int64_t waited_ns) const {
  if (const auto stall = get_recent_stall(peer, get_max_age_if_waiting_ns(waited_ns));
      stall && peer != status_table_->rank()) {
    return std::format("waits for rank {} in {}", stall->peer,
                       format_call(name(stall->operation), stall->round));
  }
  const int64_t unresponsive_ns = status_table_->get_unresponsive_ns(peer);
  if (unresponsive_ns < waited_ns / 2) return "";
  return std::format("has not answered for {}: it is stopped or unreachable",
                     format_seconds(unresponsive_ns));
}

void FailureDetector::report_failure(AbortStatus failure) {
  const std::lock_guard lock(mutex_);
  if (local_status_.failure.cause != FailureCause::none) return;
  local_status_.failure = failure;
  failed_at_ns_ = get_steady_ns();
  publish_status();
}

void FailureDetector::mark_timed_out(int peer) {
  const std::lock_guard lock(mutex_);
  timed_out_peers_.insert(peer);
}

void FailureDetector::clear_failures() {
  const std::lock_guard lock(mutex_);
  timed_out_peers_.clear();
  if (std::exchange(local_status_.failure, {}).cause != FailureCause::none) publish_status();
}

void FailureDetector::report_close() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(local_status_.closed, true)) publish_status();
}

bool FailureDetector::is_dead_or_closed(int peer) const {
  return status_table_->is_dead(peer) || has_closed(peer);
}

bool FailureDetector::has_closed(int peer) const {
  const auto entry = status_table_->read<RankStatus>(Topic::rank_status, peer);
  return entry && entry->value.closed;
}

bool FailureDetector::has_timed_out(int peer) const {
  const std::lock_guard lock(mutex_);
  return timed_out_peers_.contains(peer);
}

}  // namespace tokenferry::internal
