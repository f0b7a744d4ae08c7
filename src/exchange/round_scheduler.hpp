// Runs the rounds of the ranks that one caller drives, in call order, and throws their errors.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "exchange/exchange_impl.hpp"

namespace tokenferry::internal {

// One per Exchange or Lockstep, shared with the Exchange's Pending objects.
//
// Only one call may run at a time, because concurrent calls have no order that all ranks agree on. Except for
// close(), each method that takes a stream first throws the error of an earlier round, if one has been
// reported. The call then uses no round.
//
// Asynchronous calls complete in FIFO order. This lengthens no wait: a rank that has sent one round has sent
// all earlier rounds.
class RoundScheduler {
 public:
  // Drives one rank of `group`. Collective.
  RoundScheduler(const Group& group, const ExchangeOptions& options);
  // Drives all ranks of a Lockstep. `impls` is in rank order.
  explicit RoundScheduler(std::vector<std::unique_ptr<ExchangeImpl>> impls);

  // `index` is the rank in a Lockstep, and 0 otherwise.
  ExchangeImpl& get_impl(size_t index = 0) const { return *impls_[index]; }

  // The rounds that the host has started, including aborted ones.
  uint64_t get_round_count() const { return round_count_; }

  // The latest blocking round that failed, or the latest round that this rank aborted; 0 if there is none.
  uint64_t get_failed_round() const { return failed_round_; }

  // Runs one blocking round, and throws if it is known to have failed. `prepare` returns a contiguous range
  // with one Prepared per rank driven; that range is returned with its results filled in.
  template <class Prepare>
  auto run_blocking_round(Stream stream, uint8_t round_flags, Prepare prepare) {
    const CallScope scope(*this, stream);
    if (!is_lockstep_) {
      order_stream();
      complete_all_async();  // before `prepare`, so that earlier calls have released their pool reservations
    }
    auto calls = prepare_or_abort(prepare);
    run_round(std::span(calls.data(), calls.size()), round_flags);
    return calls;
  }

  // Runs the send phase of the Prepared that `prepare` returns, and queues the call. Not for a Lockstep.
  template <class Prepare>
  std::shared_ptr<PendingCall> start_async_round(Stream stream, uint8_t round_flags, Prepare prepare) {
    const CallScope scope(*this, stream);
    order_stream();
    reserve_async_slot(std::is_same_v<decltype(prepare()), Prepared<Gradients>>);
    auto call = std::make_shared<PendingCall>(
        PendingCall{prepare_or_abort(prepare), get_impl().get_allocation_site(stream)});
    start_async(call, round_flags);
    return call;
  }

  // Completes `call` and all earlier asynchronous calls. The error of a call's own round is stored in it.
  void complete_async_until(const PendingCall& call, Stream stream);

  // Aborts the next round. Peers throw PeerError with `reason`.
  void abort_round(std::string_view reason, Stream stream);

  // Waits for the rounds queued on the device, and throws if one failed. Then returns action(), which runs
  // while no other call can start.
  template <class Action>
  auto run_after_queued_rounds(Stream stream, Action action) {
    const CallScope scope(*this, stream);
    synchronize_stream();
    return action();
  }

  // Like run_after_queued_rounds(), but first completes all asynchronous calls.
  template <class Action>
  auto run_after_all_calls(Stream stream, Action action) {
    const CallScope scope(*this, stream);
    if (!is_capturing_) complete_all_async();
    synchronize_stream();
    return action();
  }

  // Closes the exchange, from any thread. Unless a call is running, it then throws any GPU error that no call
  // has thrown.
  void close(Stream stream);

 private:
  // Holds `is_busy_` for the duration of one call, and sets `stream_` and `is_capturing_` for it.
  class CallScope {
   public:
    struct BusyError : std::runtime_error {
      using std::runtime_error::runtime_error;
    };
    struct SkipChecks {};

    // Also throws if the exchange is closed, or an earlier round has failed.
    CallScope(RoundScheduler& scheduler, Stream stream);
    CallScope(RoundScheduler& scheduler, Stream stream, SkipChecks);
    CallScope(const CallScope&) = delete;
    CallScope& operator=(const CallScope&) = delete;
    ~CallScope();

   private:
    RoundScheduler& scheduler_;
  };

  // The methods below require a CallScope.

  // If `prepare` throws, the peers are waiting in this round, so it is aborted. A Lockstep has no other
  // caller, so its round does not start.
  template <class Prepare>
  auto prepare_or_abort(Prepare& prepare) {
    try {
      return prepare();
    } catch (const std::exception& error) {
      if (!is_lockstep_) abort_next_round(error.what());
      throw;
    }
  }

  // The backend that launches the kernels of all ranks.
  Backend& get_launch_backend() const { return get_impl().backend(); }
  int32_t get_max_in_flight() const { return get_launch_backend().context().params.max_in_flight; }

  void order_stream();
  void synchronize_stream();

  template <class Result>
  void run_round(std::span<Prepared<Result>> calls, uint8_t round_flags);
  template <class Result>
  bool run_calls(std::span<Prepared<Result>> calls, moe::PhaseRange phases, uint64_t round, Stream stream);
  bool run_phase_range(std::span<const RankCall> rank_calls, moe::PhaseRange phases, uint64_t round,
                       Stream stream);
  void publish_outputs(std::span<const RankCall> rank_calls);

  bool can_start_round() const;
  void complete_until_round_can_start();
  void reserve_async_slot(bool is_backward);
  void start_async(const std::shared_ptr<PendingCall>& call, uint8_t round_flags);
  void complete_all_async();
  void complete_oldest_async();
  template <class Result>
  bool complete_async(PendingCall& call, Prepared<Result>& prepared);

  void abort_next_round(std::string_view reason);
  void send_abort(std::string_view reason);
  void send_deferred_aborts();

  moe::RoundStatus get_worst_status() const;
  void throw_if_failed();

  // Declared first, so that the backends outlive the memory that `pending_calls_` holds.
  std::vector<std::unique_ptr<ExchangeImpl>> impls_;
  const bool is_lockstep_;

  std::atomic<bool> is_busy_ = false;  // guards all members below
  Stream stream_ = nullptr;            // of the running call
  bool is_capturing_ = false;          // whether `stream_` is in a graph capture
  uint64_t round_count_ = 0;           // rounds that the host has started
  uint64_t failed_round_ = 0;
  uint64_t async_call_count_ = 0;
  std::deque<std::shared_ptr<PendingCall>> pending_calls_;  // started but not completed, oldest first
  std::deque<std::string> deferred_aborts_;  // reasons of failed calls that could not abort their round yet
};

}  // namespace tokenferry::internal
