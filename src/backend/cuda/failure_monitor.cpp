// Polls an exchange's report, and logs the failures that no call has thrown.
#include "backend/cuda/failure_monitor.hpp"

#include <cstdio>
#include <format>

#include "base/at_exit.hpp"
#include "base/periodic_thread.hpp"
#include "exchange/round_error.hpp"
#include "fault/peer_error.hpp"

namespace tokenferry::internal {
namespace {

// The time that the caller has to throw an error before it is logged.
constexpr int64_t kLogDelayNs = 500'000'000;

}  // namespace

FailureMonitor::FailureMonitor(cuda::HeapResources& resources, const moe::Context& context,
                               bool exit_on_error)
    : resources_(resources),
      context_(context),
      exit_on_error_(exit_on_error),
      thread_(start_periodic_thread(kProbeIntervalNs, [this] { poll(kLogDelayNs); })) {
  AtExit<FailureMonitor, &FailureMonitor::poll_at_exit>::add(this);
}

FailureMonitor::~FailureMonitor() {
  AtExit<FailureMonitor, &FailureMonitor::poll_at_exit>::remove(this);
  thread_ = {};
  poll(0);
}

uint64_t FailureMonitor::get_failure_count() const {
  return std::atomic_ref(context_.report->failure_count).load();
}

void FailureMonitor::mark_thrown() {
  const std::lock_guard lock(mutex_);
  handled_count_ = get_failure_count();
  report_logged_ = false;
  first_seen_ns_ = 0;
}

void FailureMonitor::poll_at_exit() {
  resources_.wait_for_pending_work({});
  poll(0);
}

void FailureMonitor::poll(int64_t delay_ns) {
  std::unique_lock lock(mutex_);
  const uint64_t count = get_failure_count();
  if (count == handled_count_ || resources_.failure_thrown) return;
  if (first_seen_ns_ == 0) first_seen_ns_ = get_steady_ns();
  if (get_steady_ns() - first_seen_ns_ < delay_ns) return;

  const std::string message =
      std::format("rank {}: {}. {}", context_.peers.rank, format_failure(count - handled_count_),
                  exit_on_error_ ? "The process ends" : "The results of failed rounds are invalid");
  handled_count_ = count;
  report_logged_ = true;
  first_seen_ns_ = 0;
  lock.unlock();
  resources_.host->peers().host->failure_detector->warn(message);
  if (!exit_on_error_) return;
  static_cast<void>(std::fflush(nullptr));
  std::_Exit(EXIT_FAILURE);  // other threads may be in CUDA calls, which exit handlers would wait for
}

// The report holds only the first error that no call has thrown.
std::string FailureMonitor::format_failure(uint64_t new_count) const {
  // Pairs with the release in moe::report_failure.
  const moe::RoundStatus result = std::atomic_ref(context_.report->result).load(std::memory_order_acquire);
  const moe::Report report = *context_.report;
  const Peers& peers = context_.peers;
  try {
    if (result == moe::RoundStatus::exchange_failed) {
      std::rethrow_exception(make_peer_error(std::span(peers.failure_causes, peers.size),
                                             format_call(name(report.operation), report.epoch),
                                             *resources_.host->peers().host, Status::ok));
    }
    if (result == moe::RoundStatus::round_failed && !report_logged_)
      throw_round_error(report, std::span(context_.rank_errors, peers.size), peers.rank,
                        context_.placement.experts);
  } catch (const std::exception& error) {
    return new_count > 1 ? std::format("{}; {} more rounds have failed since", error.what(), new_count - 1)
                         : error.what();
  }
  return std::format("{} more rounds of graph replays have failed", new_count);
}

}  // namespace tokenferry::internal
