// wait_while, which implements every wait: timeout, abort detection and wait statistics. It never traps.
//
// A WaitPolicy holds the processor-specific parts. It is constructed from Peers and provides:
//   bool spin()                       Pauses briefly. Returns false when the spin budget is used up.
//   int64_t now_ns()                  Reads the clock.
//   void back_off(waited_ns)          Yields or sleeps, for longer as `waited_ns` grows.
//   AbortStatus probe(peer)           Detects a failure that `peer` cannot publish, such as a crash. Slow.
//   bool interrupted()                Whether the user has interrupted the wait. May be slow.
//   void notify()                     Tells the proxy of a doorbell. The proxy may delay and batch work.
//   bool submit_posted_requests()     Like notify(), at once. True if all sources have been read.
//   void report_masked(peer)          Tells the host that this rank has masked `peer` after a timeout.
//   void report_stall(stall, previous_ns)
//                                     Reports a long wait to the peers and the user. `previous_ns` is
//                                     stall.waited_ns of the previous call.
//   bool is_blocked(peer, waited_ns)  Whether `peer` waited for a third rank during this wait. May be slow.
#pragma once

#include <cstdint>

#include "tokenferry/kernel/detail/peers.hpp"

namespace tokenferry {

// The interval between a wait's slow checks: probe(), interrupted(), is_blocked() and the timeout.
inline constexpr int64_t kProbeIntervalNs = 50'000'000;

// The maximum wait time per polling step. A longer gap means that this rank was descheduled, which
// must not count towards a peer's timeout.
inline constexpr int64_t kMaxStepNs = 5 * kProbeIntervalNs;

// The peers [first, last) that a wait depends on, and the operation that it belongs to.
struct WaitSpec {
  int32_t first;
  int32_t last;  // exclusive
  Operation operation;
  uint64_t round = 0;
  bool records_wait_time = true;  // false if another thread's wait already records it

  // Whether a peer's abort or death ends the wait. A transfer gets that from its queue's status instead.
  TOKENFERRY_HD bool fails_on_peer_abort() const { return operation != Operation::transfer; }
};

// Records that a call failed because of `peer`. The store is atomic since the host may read concurrently.
TOKENFERRY_NOINLINE void record_failure(const Peers& peers, int32_t peer, AbortStatus abort_status) {
  AtomicRef<AbortStatus>(peers.failure_causes[peer]).store(abort_status);
}

// Shuts down this rank's heap. On a CPU, the proxy no longer accesses the caller's buffers after it returns.
template <class WaitPolicy>
TOKENFERRY_NOINLINE void publish_abort(const Peers& peers, AbortStatus abort_status) {
  peers.publish_abort(abort_status);
  WaitPolicy(peers).submit_posted_requests();
}

// Returns true if this rank is shut down, by a close or by another call's failure. It then ensures that
// `failure_causes` holds a cause.
TOKENFERRY_NOINLINE bool check_shut_down(const Peers& peers) {
  if (!peers.is_shut_down()) return false;
  bool has_cause = false;
  TOKENFERRY_NO_UNROLL
  for (int32_t peer = 0; peer < peers.size; ++peer) {
    has_cause |= AtomicRef<AbortStatus>(peers.failure_causes[peer]).load().cause != FailureCause::none;
  }
  if (!has_cause) record_failure(peers, peers.rank, {FailureCause::interrupted, peers.rank});
  return true;
}

// Masks `peer`. A peer that has not aborted gets an abort status from this rank that names it as late.
template <class WaitPolicy>
TOKENFERRY_NOINLINE void mask(const Peers& peers, int32_t peer) {
  const Mask reason =
      peers.get_abort_status(peer).cause != FailureCause::none ? Mask::peer_closed : Mask::timed_out;
  Mask previous = Mask::none;
  if (!AtomicRef<Mask>(peers.local(peers.masks)[peer]).compare_exchange_strong(previous, reason) ||
      reason == Mask::peer_closed)
    return;
  WaitPolicy(peers).report_masked(peer);
  if (!peers.mapped(peer)) return;
  peers.store_abort_status_if_none(peer, {FailureCause::late, peer});
  peers.wake(peer);
}

// Whether the wait for a peer has expired. A peer that is itself blocked may need one timeout for each other
// rank, so it gets `ranks * timeout_ns`.
template <class IsBlocked>
TOKENFERRY_HD bool is_timed_out(int64_t waited_ns, int64_t timeout_ns, int32_t ranks, IsBlocked is_blocked) {
  return waited_ns >= timeout_ns && (waited_ns / ranks >= timeout_ns || !is_blocked());
}

namespace detail {

// Returns the abort status of `peer`. If there is none and `probe` is set, returns the result of a probe.
template <class WaitPolicy>
TOKENFERRY_NOINLINE AbortStatus get_peer_failure(const Peers& peers, int32_t peer, bool probe) {
  const AbortStatus probed = probe ? WaitPolicy(peers).probe(peer) : AbortStatus{};
  const AbortStatus abort_status = peers.get_abort_status(peer);
  return abort_status.cause == FailureCause::none ? probed : abort_status;
}

// If the wait must fail, fills `failure_causes`, publishes the abort and returns true. Peers that aborted or
// died take precedence over peers that only timed out. The host traces both to the root cause.
template <class WaitPolicy, class IsPending>
TOKENFERRY_HD bool check_abort(const Peers& peers, WaitPolicy& wait_policy, WaitSpec spec,
                               IsPending is_pending, bool probe, int64_t waited_ns) {
  AbortStatus first_failure{};
  const auto handle_failure = [&](int32_t peer, AbortStatus abort_status) {
    if (peers.masking) return mask<WaitPolicy>(peers, peer);
    record_failure(peers, peer, abort_status);
    if (first_failure.cause == FailureCause::none) first_failure = abort_status;
  };
  if (check_shut_down(peers) || (probe && wait_policy.interrupted())) {
    first_failure = {FailureCause::interrupted, peers.rank};
    if (!peers.is_shut_down()) record_failure(peers, peers.rank, first_failure);
  }
  TOKENFERRY_NO_UNROLL
  for (int32_t peer = spec.first; spec.fails_on_peer_abort() && peer < spec.last; ++peer) {
    if (peer == peers.rank || !is_pending(peer)) continue;
    // A peer may signal and then abort, so the signal is read again after the abort status.
    const AbortStatus abort_status = get_peer_failure<WaitPolicy>(peers, peer, probe);
    if (abort_status.cause != FailureCause::none && is_pending(peer)) handle_failure(peer, abort_status);
  }
  if (probe && first_failure.cause == FailureCause::none) {
    TOKENFERRY_NO_UNROLL
    for (int32_t peer = spec.first; peer < spec.last; ++peer) {
      const auto is_blocked = [&] { return peers.masking && wait_policy.is_blocked(peer, waited_ns); };
      if (is_timed_out(waited_ns, peers.timeout_ns, peers.size, is_blocked) && is_pending(peer))
        handle_failure(peer, {FailureCause::late, peer});
    }
  }
  if (first_failure.cause != FailureCause::none) publish_abort<WaitPolicy>(peers, first_failure);
  return first_failure.cause != FailureCause::none;
}

// Flags the peers that are pending at the start of a step. Each accrues the step's time, so the statistics do
// not depend on the polling order.
template <class IsPending>
TOKENFERRY_HD void mark_pending_peers(const Peers& peers, int32_t first, int32_t last, IsPending is_pending) {
  TOKENFERRY_NO_UNROLL
  for (int32_t peer = first; peer < last; ++peer) {
    AtomicRef<int64_t>(peers.local(peers.wait_counters)[peer].is_pending)
        .store(is_pending(peer) ? 1 : 0, memory::memory_order_relaxed);
  }
}

TOKENFERRY_NOINLINE void add_wait_time(const Peers& peers, int32_t first, int32_t last, bool is_first_step,
                                       int64_t step_ns, int64_t waited_ns) {
  constexpr auto kRelaxed = memory::memory_order_relaxed;
  TOKENFERRY_NO_UNROLL
  for (int32_t peer = first; peer < last; ++peer) {
    WaitCounters& counters = peers.local(peers.wait_counters)[peer];
    if (peer != first && AtomicRef<int64_t>(counters.is_pending).load(kRelaxed) == 0) continue;
    if (is_first_step) AtomicRef<int64_t>(counters.waits).fetch_add(1, kRelaxed);
    AtomicRef<int64_t>(counters.waited_ns).fetch_add(step_ns, kRelaxed);
    if (const AtomicRef<int64_t> longest(counters.longest_ns); longest.load(kRelaxed) < waited_ns)
      longest.store(waited_ns, kRelaxed);
  }
}

}  // namespace detail

// Waits until `is_unready(peer)` has been false for every unmasked peer in `spec`. On failure, records the
// responsible ranks in `peers.failure_causes`, shuts down the heap and returns false.
template <class WaitPolicy, class IsUnready>
TOKENFERRY_HD bool wait_while(const Peers& peers, WaitSpec spec, IsUnready is_unready) {
  const auto is_pending = [&](int32_t peer) { return is_unready(peer) && !peers.masked(peer); };
  WaitPolicy wait_policy(peers);
  int64_t last_poll_ns = -1;
  int64_t waited_ns = 0;
  int64_t last_probe_ns = 0;
  TOKENFERRY_NO_UNROLL
  for (int32_t peer = spec.first; peer < spec.last; ++peer) {
    while (is_pending(peer)) {
      if (wait_policy.spin()) continue;
      const bool is_first_step = last_poll_ns < 0;
      if (is_first_step) last_poll_ns = wait_policy.now_ns();
      detail::mark_pending_peers(peers, peer + 1, spec.last, is_pending);
      wait_policy.back_off(waited_ns);
      const int64_t elapsed_ns = wait_policy.now_ns() - last_poll_ns;
      const int64_t step_ns = elapsed_ns < kMaxStepNs ? elapsed_ns : kMaxStepNs;
      last_poll_ns += elapsed_ns;
      waited_ns += step_ns;
      if (spec.records_wait_time)
        detail::add_wait_time(peers, peer, spec.last, is_first_step, step_ns, waited_ns);

      const bool just_expired = waited_ns >= peers.timeout_ns && last_probe_ns < peers.timeout_ns;
      const bool probe = just_expired || waited_ns - last_probe_ns >= kProbeIntervalNs;
      TOKENFERRY_NO_UNROLL
      for (int32_t other = peer; probe && other < spec.last; ++other) {
        if (is_pending(other))
          wait_policy.report_stall({waited_ns, spec.round, other, spec.operation}, last_probe_ns);
      }
      if (probe) last_probe_ns = waited_ns;
      if (detail::check_abort(peers, wait_policy, spec, is_pending, probe, waited_ns)) return false;
    }
  }
  return true;
}

// Waits until each peer with `chosen(peer)` has set `signals[peer]` to at least `epoch`.
template <class WaitPolicy, class Chosen>
TOKENFERRY_HD bool wait_for_all(const Peers& peers, Operation operation, uint64_t round,
                                Symmetric<Signal> signals, uint64_t epoch, Chosen chosen) {
  return wait_while<WaitPolicy>(peers, {0, peers.size, operation, round}, [&](int32_t peer) {
    return chosen(peer) && !Peers::has_reached(*peers.get_received(signals[peer], peer), epoch);
  });
}

}  // namespace tokenferry
