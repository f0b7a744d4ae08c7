// The protocol common to all operations: an all-to-all of headers, which all ranks validate identically.
//
// An operation has up to kPhaseCount phases. A phase waits only at its start, and only for earlier phases of
// other ranks, so one thread can step any number of ranks through a round.
#pragma once

#include <concepts>
#include <type_traits>

#include "moe/executor.hpp"
#include "moe/mailbox_view.hpp"
#include "moe/route.hpp"

namespace tokenferry::moe {

// kReceive never waits. It is separate from kPlan so that a host can allocate a batch between the two.
enum Phase : int32_t { kSend, kPlan, kReceive, kFinish, kPhaseCount };

// The phases [first, last) that one launch runs. An asynchronous round runs its send phase first and the rest
// later. In between, its epoch is stored in `async_slot` and other rounds may start. Asynchronous rounds
// complete in FIFO order.
struct PhaseRange {
  int32_t first = kSend;
  int32_t last = kPhaseCount;
  int32_t async_slot = -1;
  uint8_t round_flags = 0;  // flag bits for the peers' hosts
  bool captured = false;    // part of a CUDA graph
  bool cancelled = false;   // only invalidate the results

  TOKENFERRY_HD bool contains(int32_t phase) const { return first <= phase && phase < last; }
  TOKENFERRY_HD bool is_async() const { return async_slot >= 0; }

  PhaseRange slice(int32_t from, int32_t to) const { return {from, to, async_slot, round_flags, captured}; }
  // The phases from `from` up to the next one that waits for peers. Empty if `from` is `last`.
  PhaseRange slice_until_next_wait(int32_t from) const {
    return slice(from, std::min(from == kPlan ? kFinish : from + 1, last));
  }
  bool empty() const { return first == last; }
};

// A call's work before its receive phase.
struct WorkEstimate {
  int64_t iterations = 0;  // of metadata loops
  bool sends_rows = false;
};

TOKENFERRY_HD void report_failure(const Context& context, RoundStatus result, Operation operation,
                                  int32_t async_slot, uint64_t epoch) {
  Report& report = *context.report;
  report.operation = operation;
  report.async_slot = async_slot;
  report.epoch = epoch;
  ++report.failure_count;
  // Pairs with the acquire load of the host, which may poll at any time.
  AtomicRef<RoundStatus>(report.result).store(result, memory::memory_order_release);
}

// Reports that this rank's heap is shut down. `peers.failure_causes` must hold the reason.
TOKENFERRY_HD void fail_exchange(const Context& context, Operation operation, int32_t async_slot,
                                 uint64_t epoch) {
  context.peers.local(context.round_counters)->halted = Halt::all;
  report_failure(context, RoundStatus::exchange_failed, operation, async_slot, epoch);
}

// One rank's state and primitives for one round.
template <Executor T>
class Round {
  using WaitPolicy = T::WaitPolicy;

 public:
  static constexpr bool kOnHost = T::kOnHost;

  // With `needs_quiet`, wait_headers() also waits until this rank's puts to queued peers have completed.
  TOKENFERRY_HD Round(T& executor, const Context& context, Operation operation, PhaseRange phases,
                      int64_t staged_bytes, bool needs_quiet)
      : executor(executor),
        context(context),
        peers(context.peers),
        rank(peers.rank),
        ranks(peers.size),
        async_slot(phases.async_slot),
        epoch(phases.first == kSend ? get_counters().started_epoch + 1
              : is_async()          ? get_async_epoch()
                                    : get_counters().started_epoch),
        mailboxes(context, epoch, phases.first == kSend, staged_bytes),
        operation_(operation),
        round_flags_(phases.round_flags),
        captured_(phases.captured),
        needs_quiet_(needs_quiet) {}

  T& executor;
  const Context& context;
  const Peers& peers;
  const int32_t rank;
  const int32_t ranks;
  const int32_t async_slot;
  const uint64_t epoch;
  const MailboxView<WaitPolicy> mailboxes;

  // This rank's heap. As a member it would make the GPU's combine kernel spill registers.
  TOKENFERRY_HD std::byte* get_base() const { return peers.bases[rank]; }
  template <class Element>
  TOKENFERRY_HD Element* local(Symmetric<Element> array) const {
    return array.in(get_base());
  }
  TOKENFERRY_HD RoundCounters& get_counters() const { return *local(context.round_counters); }
  TOKENFERRY_HD bool is_async() const { return async_slot >= 0; }
  TOKENFERRY_HD uint64_t& get_async_epoch() const { return local(context.async_epochs)[async_slot]; }

  TOKENFERRY_HD const Header& get_header(int64_t peer) const {
    return *mailboxes.get_incoming_array(context.mailbox.header, peer);
  }
  TOKENFERRY_HD const int32_t* get_counts(int64_t peer) const {
    return mailboxes.get_incoming_array(context.mailbox.counts, peer);
  }

  // Calls `stage_chunk(first, last)` to write the staged rows of each chunk of [0, count), then `put(first,
  // last)` for the queued peers. A chunk is sent while it is cached, and its transfer overlaps with staging
  // the next. If a row goes to only one in `chunk_multiplier` peers, chunks are `chunk_multiplier` times
  // longer. A GPU uses a single chunk, since each would cost a sync.
  template <class Stage, class Put>
  TOKENFERRY_HD void stage_in_chunks(int64_t count, int64_t chunk_multiplier, Stage stage_chunk, Put put) {
    int64_t step = count;
    if constexpr (kOnHost)
      step =
          peers.any_queued() ? executor.get_rows_per_chunk(mailboxes.row_bytes()) * chunk_multiplier : count;
    for (int64_t first = 0; first < count; first += step) {
      const int64_t last = count - first < step ? count : first + step;
      stage_chunk(first, last);
      if (!peers.any_queued()) return;
      executor.sync();
      put(first, last);
      if (last < count) mailboxes.submit_posted_requests();  // the last chunk starts with the header
    }
    record_send_buffer_use(count);
  }

  TOKENFERRY_HD Consumer get_staged_consumer() const {
    return peers.any_queued() ? Consumer::transport : ranks > 1 ? Consumer::peer : Consumer::user;
  }

  // These tell the host's page reclaimer which pages are in use.
  TOKENFERRY_HD void record_recv_buffer_use(int64_t rows) const {
    if (kOnHost) context.report->recv_buffer_bytes = rows * mailboxes.row_bytes();
  }
  TOKENFERRY_HD void record_send_buffer_use(int64_t rows) const {
    if (kOnHost) context.report->send_buffer_bytes = rows * mailboxes.row_bytes();
  }

  // Adds `get_bytes(peer)` to each unmasked peer's counter.
  template <class GetBytes>
  TOKENFERRY_HD void count_bytes(Symmetric<int64_t> counters, GetBytes get_bytes) {
    executor.for_each(
        ranks, [&](int64_t peer) { local(counters)[peer] += peers.masked(peer) ? 0 : get_bytes(peer); });
  }

  // Fills a result of a failed round with NaN.
  TOKENFERRY_HD void fill_nan(std::byte* result, int64_t bytes) { fill(result, 0xff, bytes); }
  TOKENFERRY_HD void fill(std::byte* result, uint8_t byte, int64_t bytes) {
    constexpr int64_t kChunkBytes = 16 << 10;
    executor.for_each_subgroup(
        divide_up(bytes, kChunkBytes), kChunkBytes / 64, [&](auto subgroup, int64_t i) {
          subgroup.fill(result + i * kChunkBytes, byte,
                        bytes - i * kChunkBytes < kChunkBytes ? bytes - i * kChunkBytes : kChunkBytes);
        });
  }

  // Waits until all puts to queued peers have completed, so that the send buffers can be reused.
  TOKENFERRY_HD bool drain() {
    executor.sync();
    return executor.broadcast_result([&] { return queued::quiet<WaitPolicy>(peers, 0, ranks); });
  }

  // False if `phases` must be skipped because this round or an earlier one has failed.
  TOKENFERRY_HD bool may_run(PhaseRange phases) const {
    if (phases.cancelled) return false;
    // Peers continue a round whose send phase has run, even if an earlier round failed.
    if (is_async() && phases.first != kSend) return epoch != 0;
    const Halt halted = get_counters().halted;
    if (halted == Halt::none) return true;
    if (captured_) return halted == Halt::eager_calls && get_counters().failed_epoch != epoch;
    // The other threads return false for either value.
    if (executor.is_leader()) get_counters().halted = Halt::all;
    return false;
  }

  // Waits until this round's banks are free. They already are unless this rank aborted a round.
  TOKENFERRY_HD bool wait_for_free_banks() {
    const uint64_t max_in_flight = context.params.max_in_flight;
    return get_counters().received_epoch + max_in_flight >= epoch ||
           wait(context.header_signals, epoch - max_in_flight, [](int32_t) { return true; });
  }

  // Sends `make_header(peer)` to each peer, and publishes all earlier writes to its mailbox and receive
  // buffer. `get_ranges(peer)` gives the MailboxRanges to put to a queued peer.
  template <class MakeHeader, class GetRanges>
  TOKENFERRY_HD void send_headers(MakeHeader make_header, GetRanges get_ranges) {
    const int32_t masked_rank = peers.masking ? get_next_masked_rank() : -1;
    executor.for_each(ranks, [&](int64_t step) {
      const int32_t peer = peers.get_rotated_peer(step);
      Header header = make_header(peer);
      header.operation = operation_;
      header.bank = static_cast<uint8_t>(mailboxes.bank());
      header.is_async = is_async();
      header.has_unraised_error = get_counters().halted == Halt::eager_calls;
      header.received_epoch = get_counters().received_epoch;
      header.round_flags = round_flags_;
      header.masked_rank = static_cast<int16_t>(masked_rank);
      *mailboxes.get_outgoing_array(context.mailbox.header, peer) = header;
    });
    signal(context.header_signals, [&](int32_t peer) { return peers.mapped(peer); });
    executor.for_each(peers.any_queued() ? ranks - 1 : 0, [&](int64_t step) {
      const int32_t peer = peers.get_rotated_peer(step);
      if (peers.mapped(peer)) return;
      mailboxes.reset_cursor(peer);
      mailboxes.put_mailbox(peer, get_ranges(peer));
      queued::signal<WaitPolicy>(peers, context.header_signals[rank], epoch, peer, needs_quiet_);
    });
    if (peers.any_queued()) executor.sync();  // the leader's wait covers every thread's puts
    if (!executor.is_leader()) return;
    executor.wait_for_blocks();  // every block has read the state that changes here
    get_counters().started_epoch = epoch;
    get_counters().bad_pair = kNoBadPair;
    local(context.bank_epochs)[mailboxes.bank()] = epoch;
    if (is_async()) get_async_epoch() = epoch;
  }

  // Waits for all headers and validates them. Returns true if the round continues.
  TOKENFERRY_HD bool wait_headers() {
    const auto get_header_error = [&](int32_t peer) {
      return peers.masked(peer) ? RankError{}
                                : validate_header(get_header(peer), get_header(rank), context.params.topk);
    };
    // A rank that aborted the round may have exited without acknowledging puts. Its header's error is more
    // informative than the failed quiet, so it takes precedence.
    const auto check_puts = [&] {
      if (peers.masking) adopt_peer_masks();
      if (!peers.any_queued()) return true;
      // If a later round has started, its quiet covers this round too, so this one need not wait for its
      // rows.
      if (check_shut_down(peers)) return false;
      bool is_ok =
          !needs_quiet_ || epoch < get_counters().started_epoch || queued::quiet<WaitPolicy>(peers, 0, ranks);
      TOKENFERRY_NO_UNROLL
      for (int32_t peer = 0; !is_ok && peer < ranks; ++peer)
        is_ok = get_header_error(peer).error_code != ErrorCode::none;
      return is_ok;
    };
    const auto can_skip_check = [&](int32_t) { return !peers.masking && !peers.any_queued(); };
    if (!wait(context.header_signals, epoch, [](int32_t) { return true; }, can_skip_check, check_puts))
      return false;
    const bool is_ok = validate_ranks(get_header_error);
    if (executor.is_leader()) record_headers();
    return is_ok;
  }

  // Returns true if `get_error(peer)` is empty for every rank. Otherwise halts the exchange and reports the
  // errors.
  template <class GetError>
  TOKENFERRY_HD bool validate_ranks(GetError get_error) {
    if (!executor.any(ranks, [&](int32_t peer) { return get_error(peer).error_code != ErrorCode::none; }))
      return true;
    executor.sync();  // every thread has seen that the exchange is not halted yet
    if (!executor.is_leader()) return false;
    const bool is_first = get_counters().halted == Halt::none;  // the first error is not overwritten
    bool is_new = false;
    bool replays_continue = captured_ && get_counters().halted != Halt::all;
    TOKENFERRY_NO_UNROLL
    for (int32_t peer = ranks - 1; peer >= 0; --peer) {
      const RankError rank_error = get_error(peer);
      is_new |= rank_error.error_code != ErrorCode::none && rank_error.error_code != ErrorCode::failed_batch;
      replays_continue &= rank_error.error_code != ErrorCode::unraised_error;
      if (is_first) context.rank_errors[peer] = rank_error;
      if (is_first && rank_error.error_code == ErrorCode::aborted)
        context.report->reason = *mailboxes.get_incoming_array(context.mailbox.reason, peer);
    }
    get_counters().failed_epoch = epoch;
    get_counters().halted = replays_continue ? Halt::eager_calls : Halt::all;
    if (is_first) {
      report_failure(context, RoundStatus::round_failed, operation_, async_slot, epoch);
    } else if (is_new && captured_) {
      ++context.report->failure_count;
    }
    return false;
  }

  // Signals the mapped peers for which `is_selected(peer)` holds, after all of the executor's earlier writes.
  template <class IsSelected>
  TOKENFERRY_HD void signal(Symmetric<Signal> signals, IsSelected is_selected) {
    executor.sync();
    executor.for_each(ranks - 1, [&](int64_t step) {
      if (const int32_t peer = peers.get_rotated_peer(step); is_selected(peer) && !peers.masked(peer))
        peers.store_signal(signals[rank], epoch, peer);
    });
  }

  // Waits until the selected peers' `signals` reach `awaited_epoch`, then calls `check_after_wait()`, which
  // must set peers.failure_causes if it returns false. That call may be skipped if `can_skip_check(peer)`
  // holds for every rank.
  template <class IsSelected, class CanSkipCheck, class CheckAfterWait>
  TOKENFERRY_HD bool wait(Symmetric<Signal> signals, uint64_t awaited_epoch, IsSelected is_selected,
                          CanSkipCheck can_skip_check, CheckAfterWait check_after_wait) {
    if (ranks == 1) return true;
    const auto is_awaited = [&](int32_t peer) { return peer != rank && is_selected(peer); };
    const auto has_arrived = [&](int32_t peer) {
      return !is_awaited(peer) || peers.masked(peer) ||
             Peers::has_reached(*peers.get_received(signals[peer], peer), awaited_epoch);
    };
    const bool arrived_on_fast_path = executor.poll_arrivals(ranks, has_arrived, can_skip_check);
    const auto wait_for_arrivals = [&] {
      return arrived_on_fast_path ||
             (wait_for_all<WaitPolicy>(peers, operation_, epoch, signals, awaited_epoch, is_awaited) &&
              check_after_wait());
    };
    if (executor.broadcast_result(wait_for_arrivals)) return true;
    if (executor.is_leader()) fail_exchange(context, operation_, async_slot, epoch);
    return false;
  }
  template <class IsSelected>
  TOKENFERRY_HD bool wait(Symmetric<Signal> signals, uint64_t awaited_epoch, IsSelected is_selected) {
    return wait(signals, awaited_epoch, is_selected, [](int32_t) { return true; }, [] { return true; });
  }

 private:
  // Ranks with different masks could disagree on every later round. So each header names one rank that its
  // sender masked after a timeout, in rotation, and receivers mask it too. If two ranks name each other, the
  // lower one stays.
  TOKENFERRY_HD int32_t get_next_masked_rank() const {
    uint64_t count = 0;
    TOKENFERRY_NO_UNROLL
    for (int32_t peer = 0; peer < ranks; ++peer) count += peers.get_mask(peer) == Mask::timed_out ? 1 : 0;
    uint64_t skipped = 0;
    TOKENFERRY_NO_UNROLL
    for (int32_t peer = 0; count > 0 && peer < ranks; ++peer) {
      if (peers.get_mask(peer) == Mask::timed_out && skipped++ == epoch % count) return peer;
    }
    return -1;
  }
  TOKENFERRY_HD void adopt_peer_masks() const {
    TOKENFERRY_NO_UNROLL
    for (int32_t peer = 0; peer < ranks; ++peer) {
      const int32_t masked_rank = peers.masked(peer) ? -1 : get_header(peer).masked_rank;
      if (masked_rank >= 0 && masked_rank != rank) mask<WaitPolicy>(peers, masked_rank);
    }
  }

  TOKENFERRY_HD void record_headers() const {
    uint64_t min_received_epoch = epoch;
    uint8_t round_flags = 0;
    TOKENFERRY_NO_UNROLL
    for (int32_t peer = 0; peer < ranks; ++peer) {
      if (peers.masked(peer)) continue;
      min_received_epoch = get_header(peer).received_epoch < min_received_epoch
                               ? get_header(peer).received_epoch
                               : min_received_epoch;
      round_flags |= get_header(peer).round_flags;
    }
    if (round_flags != get_counters().round_flags)
      context.report->round_flags = get_counters().round_flags = round_flags;
    get_counters().received_epoch = epoch;
    get_counters().min_received_epoch = min_received_epoch;
  }

  const Operation operation_;
  const uint8_t round_flags_;
  const bool captured_;
  const bool needs_quiet_;
};

// An operation, as run_phases() and the backends use it. It is trivially copyable, since it is a kernel
// parameter.
template <class Op, class T>
concept RoundOp =
    std::is_trivially_copyable_v<Op> && requires(const Op op, Round<T>& round, const ExchangeParams& params) {
      // If false, the round ends after the send phase.
      { Op::kWaitsForHeaders } -> std::convertible_to<bool>;
      // Whether the host may allocate outputs before kReceive. A range that starts there calls
      // bind_outputs().
      { Op::kAllocatesAfterPlan } -> std::convertible_to<bool>;
      requires !Op::kAllocatesAfterPlan || requires { op.bind_outputs(round); };
      // Whether, in invariant mode, the proxy may read rows directly from the caller's memory.
      { Op::kPutsFromUserRows } -> std::convertible_to<bool>;
      // Whether it sends tokens with a TokenSender. On a GPU it then gets shared memory for bulk copies.
      { Op::kScattersTokens } -> std::convertible_to<bool>;

      { op.operation() } -> std::same_as<Operation>;
      // Null if the operation moves no rows. For the host only.
      { op.get_route() } -> std::same_as<const Route*>;
      // The size of one staged row.
      { op.staged_bytes(params) } -> std::same_as<int64_t>;
      { op.estimate_work(round) } -> std::same_as<WorkEstimate>;

      // The phases. plan() and finish() return false if the round has failed.
      op.send(round);
      { op.plan(round) } -> std::same_as<bool>;
      op.receive(round);
      { op.finish(round) } -> std::same_as<bool>;
      // Runs if the round ends early. It leaves results that are safe to use and recognisably invalid.
      op.invalidate_outputs(round);
    };

// Runs `phases` of `call` for one rank.
template <Executor T, RoundOp<T> Call>
TOKENFERRY_HD void run_phases(T& executor, const Context& context, const Call& call, PhaseRange phases) {
  // On a host, an invariant combine puts rows from the caller's `y`, so the puts must complete before the
  // call returns. On a GPU every round needs a quiet, since no host call flushes its puts before the process
  // exits.
  const bool puts_from_user_rows =
      Call::kPutsFromUserRows && context.params.invariant && !phases.is_async() && !context.params.masking;
  Round<T> round(executor, context, call.operation(), phases, call.staged_bytes(context.params),
                 puts_from_user_rows || !T::kOnHost);
  const WorkEstimate work = call.estimate_work(round);
  const bool sends = phases.first == kSend;
  const int64_t iterations = phases.first >= kReceive ? round.ranks : work.iterations;
  bool is_running = executor.run_in_block(sends && work.sends_rows ? kUnboundedIterations : iterations, [&] {
    if (sends && phases.is_async() && executor.is_leader()) round.get_async_epoch() = 0;
    if (!round.may_run(phases) || (sends && !round.wait_for_free_banks())) return false;
    if (sends) call.send(round);
    if constexpr (Call::kAllocatesAfterPlan) {
      if (phases.first == kReceive) call.bind_outputs(round);
    }
    return !phases.contains(kPlan) || (Call::kWaitsForHeaders && executor.run_in_block(iterations, [&] {
      return round.wait_headers() && call.plan(round);
    }));
  });
  if (is_running && phases.contains(kReceive)) call.receive(round);
  if (is_running && phases.contains(kFinish)) is_running = call.finish(round);
  if (!is_running) call.invalidate_outputs(round);
}

}  // namespace tokenferry::moe
