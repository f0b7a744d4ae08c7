// How a CPU thread waits for a peer: it spins, then yields, then sleeps on a futex.
#include <sched.h>

#include "fault/wait_context.hpp"
#include "tokenferry/kernel/host.hpp"

namespace tokenferry {
namespace {

constexpr int64_t kSpinNs = 5'000'000;  // exceeds the normal skew between ranks in a large round
constexpr int kMaxYields = 16;
constexpr int64_t kFirstSleepNs = 500'000;

}  // namespace

int64_t HostWaitPolicy::now_ns() { return get_steady_ns(); }

void HostWaitPolicy::drive_proxy() { proxy_progressed_ |= peers_.host->proxy->try_poll(); }

void HostWaitPolicy::back_off(int64_t waited_ns) {
  if (std::exchange(proxy_progressed_, false)) {
    idle_since_ns_ = waited_ns;
    yields_ = 0;
  }
  const bool should_spin = !peers_.oversubscribed && waited_ns - idle_since_ns_ < kSpinNs;
  if (!should_spin && yields_ == kMaxYields) return sleep(waited_ns);
  yields_ += should_spin ? 0 : 1;
  // The thread that holds the proxy's mutex, or is next to ring a doorbell, may be on the same core.
  if (!should_spin || peers_.any_queued()) ::sched_yield();
  spins_left_ = should_spin || peers_.any_queued() ? get_spin_count() : 0;
}

void HostWaitPolicy::sleep(int64_t waited_ns) {
  uint32_t& sleep_flag = *peers_.local(peers_.sleep_flag);
  // After setting `sleep_flag` the waiter checks the signal once more, and its first sleep is short, because
  // Peers::wake can miss the flag.
  if (std::atomic_ref(sleep_flag).exchange(1) == 0 || sleep_ns_ == 0) {
    sleep_ns_ = kFirstSleepNs;
    return;
  }
  if (peers_.any_queued()) peers_.host->proxy->yield_to_proxy_thread();
  const int64_t remaining_ns = peers_.timeout_ns - waited_ns;
  sleep_while_set(sleep_flag,
                  remaining_ns > 0 ? std::min(sleep_ns_, std::max(remaining_ns, kFirstSleepNs)) : sleep_ns_);
  sleep_ns_ = kProbeIntervalNs;
}

bool HostWaitPolicy::dead(int32_t peer) const {
  return peers_.host->failure_detector->status_table().is_dead(peer);
}

void HostWaitPolicy::report_stall(const StallReport& stall, int64_t earlier_ns) const {
  peers_.host->failure_detector->report_stall(stall, earlier_ns);
}

bool HostWaitPolicy::is_blocked(int32_t peer, int64_t waited_ns) const {
  return peers_.host->failure_detector->is_blocked(peer, waited_ns);
}

void HostWaitPolicy::report_masked(int32_t peer) const {
  peers_.host->failure_detector->mark_timed_out(peer);
  if (!peers_.mapped(peer)) peers_.host->proxy->report_masked(peers_.remote_abort_status, peer);
}

bool HostWaitPolicy::interrupted() const {
  const auto& is_interrupted = peers_.host->options.interrupted;
  return is_interrupted && is_interrupted();
}

void HostWaitPolicy::notify() const { peers_.host->proxy->notify(); }

bool HostWaitPolicy::submit_posted_requests() const {
  return !peers_.any_queued() || peers_.host->proxy->submit_posted_requests();
}

}  // namespace tokenferry
