// Blocking and asynchronous rounds, aborts, and the conversion of failure reports into exceptions.
#include "exchange/round_scheduler.hpp"

#include <algorithm>
#include <format>
#include <ranges>

#include "exchange/round_error.hpp"
#include "fault/peer_error.hpp"

namespace tokenferry::internal {
namespace {

using moe::RoundStatus;

RoundStatus load_status(const ExchangeImpl& impl) {
  // Acquire: pairs with the release store of Report::result by the round that failed (moe/round.hpp).
  return std::atomic_ref(impl.backend().context().report->result).load(std::memory_order_acquire);
}

bool has_own_error(const ExchangeImpl& impl) {
  const moe::Context& context = impl.backend().context();
  return context.rank_errors[context.peers.rank].error_code != moe::ErrorCode::none;
}

}  // namespace

RoundScheduler::CallScope::CallScope(RoundScheduler& scheduler, Stream stream, SkipChecks)
    : scheduler_(scheduler) {
  // Acquire: pairs with the release in the destructor, when successive calls come from different threads.
  if (scheduler.is_busy_.exchange(true, std::memory_order_acquire)) {
    throw BusyError("another call on this exchange is still running; make one call at a time");
  }
  scheduler.stream_ = stream;
  scheduler.is_capturing_ = false;
}

// Delegation makes the destructor release `is_busy_` if a check throws.
RoundScheduler::CallScope::CallScope(RoundScheduler& scheduler, Stream stream)
    : CallScope(scheduler, stream, SkipChecks{}) {
  for (const auto& impl : scheduler.impls_) impl->backend().heap().check_open();
  scheduler.is_capturing_ = scheduler.get_launch_backend().is_capturing(stream);
  const auto& pending_calls = scheduler.pending_calls_;
  if (!pending_calls.empty() && (pending_calls.front()->site.capture_id != 0) != scheduler.is_capturing_) {
    throw std::invalid_argument(
        "a call is in flight across the start or end of a capture: wait for it, or call check(), before "
        "then");
  }
  if (!scheduler.is_capturing_) scheduler.throw_if_failed();
}

RoundScheduler::CallScope::~CallScope() { scheduler_.is_busy_.store(false, std::memory_order_release); }

RoundScheduler::RoundScheduler(const Group& group, const ExchangeOptions& options) : is_lockstep_(false) {
  impls_.push_back(std::make_unique<ExchangeImpl>(group, options));
}

RoundScheduler::RoundScheduler(std::vector<std::unique_ptr<ExchangeImpl>> impls)
    : impls_(std::move(impls)), is_lockstep_(true) {}

void RoundScheduler::complete_async_until(const PendingCall& call, Stream stream) {
  const CallScope scope(*this, stream);
  while (!call.is_complete) complete_oldest_async();
}

void RoundScheduler::abort_round(std::string_view reason, Stream stream) {
  const CallScope scope(*this, stream);
  abort_next_round(reason);
}

void RoundScheduler::close(Stream stream) {
  Backend& backend = get_launch_backend();
  const bool was_open = !backend.is_shut_down();
  backend.heap().close();
  if (!was_open || !get_impl().device().is_cuda()) return;
  try {
    const CallScope scope(*this, stream, CallScope::SkipChecks{});
    backend.wait_for_pending_work(stream);
    backend.throw_unreported_failure();
    if (get_worst_status() == RoundStatus::round_failed) throw_if_failed();
  } catch (const CallScope::BusyError&) {  // NOLINT(bugprone-empty-catch): the running call reports the error
  }
}

// Orders `stream_` after the earlier calls. If that fails, an abort could not be ordered on the stream
// either, so the next call sends it.
void RoundScheduler::order_stream() {
  try {
    get_launch_backend().order_stream(stream_);
  } catch (const std::invalid_argument& error) {
    deferred_aborts_.emplace_back(error.what());
    throw;
  }
}

void RoundScheduler::synchronize_stream() {
  if (is_capturing_) throw std::invalid_argument("this call cannot be captured: it waits for the stream");
  get_launch_backend().order_stream(stream_);
  get_launch_backend().synchronize(stream_);
  throw_if_failed();
}

template <class Result>
void RoundScheduler::run_round(std::span<Prepared<Result>> calls, uint8_t round_flags) {
  if (!run_calls(calls, {.round_flags = round_flags}, ++round_count_, stream_)) return;
  // After exchange_failed a peer may still write to the reserved pool memory, so it is never released.
  if (get_worst_status() == RoundStatus::round_failed) {
    failed_round_ = round_count_;
    for (size_t i = 0; i < calls.size(); ++i) impls_[i]->cancel_reservation(calls[i].rank_call);
  }
  throw_if_failed();
  for (const auto& call : calls) {
    call.rank_call.backend->reclaim_pages();
    if (call.allocation_error) std::rethrow_exception(call.allocation_error);
  }
}

// Runs `phases`, pausing at the calls' report_phase to complete them from the report. Returns true if the
// report already shows whether the round failed.
template <class Result>
bool RoundScheduler::run_calls(std::span<Prepared<Result>> calls, moe::PhaseRange phases, uint64_t round,
                               Stream stream) {
  std::vector<RankCall> copies;
  const auto get_rank_calls = [&]() -> std::span<const RankCall> {
    if (calls.size() == 1) return {&calls.front().rank_call, 1};
    copies.assign_range(calls | std::views::transform(&Prepared<Result>::rank_call));
    return copies;
  };
  const std::optional<moe::Phase> report_phase = calls.front().report_phase;
  if (!report_phase) return run_phase_range(get_rank_calls(), phases, round, stream);

  if (!run_phase_range(get_rank_calls(), phases.slice(phases.first, *report_phase), round, stream))
    get_launch_backend().synchronize(stream);
  if (get_launch_backend().context().report->rows < 0) return true;
  for (size_t i = 0; i < calls.size(); ++i) impls_[i]->complete_from_report(calls[i], stream);
  if (*report_phase == phases.last) return true;
  const std::span<const RankCall> rank_calls = get_rank_calls();
  if (!get_launch_backend().context().params.uses_pool) publish_outputs(rank_calls);
  run_phase_range(rank_calls, phases.slice(*report_phase, phases.last), round, stream);
  return true;
}

// Returns true if the phases have finished, and false if they are only queued on `stream`.
bool RoundScheduler::run_phase_range(std::span<const RankCall> rank_calls, moe::PhaseRange phases,
                                     uint64_t round, Stream stream) {
  StatisticsWriter* writer = rank_calls.size() == 1 ? get_impl().get_statistics_writer() : nullptr;
  return writer != nullptr ? writer->run(rank_calls.front(), phases, stream, round)
                           : get_launch_backend().run(rank_calls, phases, stream);
}

// Writes each rank's output addresses to Context::outputs. There is no race: the kernels that read that table
// for the previous dispatch finished before this dispatch's plan phase.
void RoundScheduler::publish_outputs(std::span<const RankCall> rank_calls) {
  for (const RankCall& rank_call : rank_calls) {
    const int32_t rank = rank_call.backend->context().peers.rank;
    for (const auto& impl : impls_)
      impl->backend().context().outputs[rank] = std::get<moe::Dispatch>(rank_call.call).output;
  }
}

// Round n may start only after round n - max_in_flight has completed, or a bank would be reused too early.
bool RoundScheduler::can_start_round() const {
  return pending_calls_.empty() || pending_calls_.front()->round + get_max_in_flight() > round_count_ + 1;
}

void RoundScheduler::complete_until_round_can_start() {
  while (!can_start_round()) complete_oldest_async();
}

// Throws if the caller still holds max_in_flight incomplete calls. The abort for the peers is deferred until
// a round can start. Calls whose Pending was dropped do not count, and are completed as needed.
void RoundScheduler::reserve_async_slot(bool is_backward) {
  const auto is_held_by_caller = [](const auto& call) {
    return call.use_count() > 1 && !call->is_backward();
  };
  if (is_backward || std::ranges::count_if(pending_calls_, is_held_by_caller) < get_max_in_flight()) {
    send_deferred_aborts();
    return complete_until_round_can_start();
  }
  const std::string message = std::format(
      "max_in_flight is {}, and rank {} has that many calls in flight: wait for one, or make the exchange "
      "with a larger max_in_flight",
      get_max_in_flight(), get_launch_backend().context().peers.rank);
  if (!is_capturing_) deferred_aborts_.push_back(message);
  throw std::runtime_error(message);
}

void RoundScheduler::start_async(const std::shared_ptr<PendingCall>& call, uint8_t round_flags) {
  call->round = ++round_count_;
  call->async_slot = static_cast<int32_t>(async_call_count_++ % get_max_in_flight());
  const RankCall& rank_call =
      std::visit([](auto& prepared) -> const RankCall& { return prepared.rank_call; }, call->prepared);
  const bool finished = run_phase_range(
      {&rank_call, 1}, {moe::kSend, moe::kPlan, call->async_slot, round_flags}, call->round, stream_);
  pending_calls_.push_back(call);
  if (finished) throw_if_failed();
}

void RoundScheduler::complete_all_async() {
  while (!pending_calls_.empty()) complete_oldest_async();
  send_deferred_aborts();
}

// Deferred aborts belong to earlier calls, so they use the freed slot before any new call does.
void RoundScheduler::complete_oldest_async() {
  const std::shared_ptr<PendingCall> call = std::move(pending_calls_.front());
  pending_calls_.pop_front();
  bool other_round_failed = false;
  try {
    other_round_failed =
        std::visit([&](auto& prepared) { return complete_async(*call, prepared); }, call->prepared);
  } catch (...) {
    call->error = std::current_exception();
  }
  // Release: pairs with the acquire in Pending::wait.
  std::atomic_ref(call->is_complete).store(true, std::memory_order_release);

  if (call->error && get_launch_backend().is_shut_down()) std::rethrow_exception(call->error);
  if (other_round_failed) throw_if_failed();
  send_deferred_aborts();
}

// Runs the remaining phases of `call`, and throws the error of its own round. Returns true if a GPU has
// reported the failure of an earlier round. That error must go to the current caller: in `call` it would be
// lost if the Pending was dropped.
template <class Result>
bool RoundScheduler::complete_async(PendingCall& call, Prepared<Result>& prepared) {
  if (!run_calls(std::span(&prepared, 1), {moe::kPlan, moe::kPhaseCount, call.async_slot}, call.round,
                 call.site.stream)) {
    if (!call.needs_round_flags) return false;
    get_launch_backend().synchronize(call.site.stream);
  }
  const RoundStatus status = get_worst_status();
  if (status == RoundStatus::exchange_failed) throw_if_failed();

  const moe::Report& report = *get_launch_backend().context().report;
  const bool has_no_result = prepared.report_phase && report.rows < 0;
  const bool own_round_failed = status != RoundStatus::ok && report.async_slot == call.async_slot &&
                                !(has_no_result && report.rows == moe::Report::kNotStarted);
  if (own_round_failed || has_no_result) {
    get_impl().cancel_reservation(prepared.rank_call);
    prepared.result = {};
    if (own_round_failed) throw_if_failed();
    call.error = std::make_exception_ptr(
        std::runtime_error("dispatch failed: it was queued on the GPU behind a round that failed"));
  } else {
    call.round_flags = report.round_flags;
    call.error = prepared.allocation_error;
    if (call.error) prepared.result = {};
    get_launch_backend().reclaim_pages();
  }
  return status != RoundStatus::ok;
}

void RoundScheduler::abort_next_round(std::string_view reason) {
  if (is_capturing_) return;  // a capture runs no round, so no peer is waiting
  send_deferred_aborts();
  complete_until_round_can_start();
  send_abort(reason);
}

void RoundScheduler::send_abort(std::string_view reason) {
  const RankCall rank_call{&get_launch_backend(), moe::AbortOp{FixedString(reason)}};
  failed_round_ = ++round_count_;
  if (run_phase_range({&rank_call, 1}, {}, round_count_, stream_)) throw_if_failed();
}

void RoundScheduler::send_deferred_aborts() {
  for (; !is_capturing_ && !deferred_aborts_.empty() && can_start_round(); deferred_aborts_.pop_front())
    send_abort(deferred_aborts_.front());
}

RoundStatus RoundScheduler::get_worst_status() const {
  RoundStatus worst = RoundStatus::ok;
  for (const auto& impl : impls_) worst = std::max(worst, load_status(*impl));
  return worst;
}

// Throws the failure that any rank has reported. After round_failed it resets the reports, so that the next
// round can run.
void RoundScheduler::throw_if_failed() {
  if (get_worst_status() == RoundStatus::ok) return;
  if (impls_.size() > 1) {  // the other ranks' kernels may not have written their reports yet
    get_launch_backend().order_stream(stream_);
    get_launch_backend().synchronize(stream_);
  }
  const RoundStatus status = get_worst_status();
  const ExchangeImpl& reporter = **std::ranges::max_element(
      impls_, {}, [](const auto& impl) { return std::pair(load_status(*impl), has_own_error(*impl)); });
  const moe::Context& context = reporter.backend().context();
  const auto rank_count = static_cast<size_t>(context.peers.size);
  const moe::Report report = *context.report;
  if (status == RoundStatus::exchange_failed) {
    // Save now, because the launcher may kill this process next.
    if (StatisticsWriter* writer = reporter.get_statistics_writer()) writer->save();
    reporter.backend().heap().throw_failure(name(report.operation), report.epoch);
  }

  const std::vector rank_errors(context.rank_errors, context.rank_errors + rank_count);
  for (const auto& impl : impls_) {
    impl->backend().resume(stream_);  // if this throws, the report keeps the error
    impl->backend().context().report->result = RoundStatus::ok;
  }
  throw_round_error(report, rank_errors, context.peers.rank, context.placement.experts);
}

template void RoundScheduler::run_round(std::span<Prepared<Batch>>, uint8_t);
template void RoundScheduler::run_round(std::span<Prepared<Array>>, uint8_t);
template void RoundScheduler::run_round(std::span<Prepared<Gradients>>, uint8_t);
template void RoundScheduler::run_round(std::span<Prepared<Notification>>, uint8_t);

}  // namespace tokenferry::internal
