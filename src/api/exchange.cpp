// Exchange and Pending. ExchangeImpl prepares each call, and RoundScheduler runs it.
#include "tokenferry/exchange.hpp"

#include <format>

#include "base/limits.hpp"
#include "exchange/round_scheduler.hpp"

namespace tokenferry {
namespace {

using internal::ExchangeImpl;
using internal::RoundScheduler;
using SharedScheduler = std::shared_ptr<RoundScheduler>;

template <class Prepare>
auto call_blocking(RoundScheduler& scheduler, Stream stream, uint8_t round_flags, Prepare prepare) {
  auto calls = scheduler.run_blocking_round(stream, round_flags,
                                            [&] { return std::array{prepare(scheduler.get_impl())}; });
  return std::move(calls.front().result);
}

template <class Result, class Prepare>
Pending<Result> call_async(const SharedScheduler& scheduler, Stream stream, uint8_t round_flags,
                           Prepare prepare) {
  return {scheduler,
          scheduler->start_async_round(stream, round_flags, [&] { return prepare(scheduler->get_impl()); })};
}

// Counters stay readable after the exchange has shut down, since they are needed to diagnose the failure.
template <class Read>
auto read_counters(RoundScheduler& scheduler, Stream stream, Read read) {
  return scheduler.get_impl().backend().is_shut_down() ? read() : scheduler.run_after_all_calls(stream, read);
}

}  // namespace

template <class Result>
Result Pending<Result>::wait(Stream stream) const {
  // Acquire: pairs with the release in RoundScheduler::complete_oldest_async, which another thread may have
  // run.
  if (!std::atomic_ref(call_->is_complete).load(std::memory_order_acquire))
    scheduler_->complete_async_until(*call_, stream);
  if (call_->error) std::rethrow_exception(call_->error);
  const Result& result = std::get<internal::Prepared<Result>>(call_->prepared).result;
  if (stream != call_->site.stream) {
    const ExchangeImpl& impl = scheduler_->get_impl();
    impl.record_use(result, call_->site, stream);
    impl.backend().order_stream(stream);
  }
  return result;
}

template <class Result>
Result Pending<Result>::unfilled() const {
  const auto& prepared = std::get<internal::Prepared<Result>>(call_->prepared);
  if (prepared.report_phase) throw std::invalid_argument("unfilled() requires a static batch");
  return prepared.result;
}

template <class Result>
uint8_t Pending<Result>::get_round_flags() const {
  return call_->round_flags;
}

template <class Result>
void Pending<Result>::request_round_flags() const {
  call_->needs_round_flags = true;
}

template class Pending<Gradients>;
template class Pending<Batch>;
template class Pending<Array>;

int64_t Batch::get_token_count() const { return handle_ ? handle_->route.tokens : 0; }

bool Batch::is_static() const { return handle_ && handle_->is_static; }

Exchange::Exchange(const Group& group, const ExchangeOptions& options)
    : scheduler_(make_fork_safe<RoundScheduler>(group, options)) {}

Batch Exchange::dispatch(const Payload& x, View topk_ids, std::optional<View> topk_weights,
                         const DispatchOptions& options) {
  return call_blocking(*scheduler_, options.stream, options.round_flags, [&](ExchangeImpl& impl) {
    return impl.prepare_dispatch(x, topk_ids, topk_weights, options);
  });
}

Batch Exchange::redispatch(const Payload& x, const Batch& batch, const RedispatchOptions& options) {
  return call_blocking(*scheduler_, options.stream, options.round_flags,
                       [&](ExchangeImpl& impl) { return impl.prepare_redispatch(x, batch, options); });
}

Array Exchange::combine(View y, const Batch& batch, const CombineOptions& options) {
  return call_blocking(*scheduler_, options.stream, options.round_flags,
                       [&](ExchangeImpl& impl) { return impl.prepare_combine(y, batch, options); });
}

Pending<Batch> Exchange::dispatch_async(const Payload& x, View topk_ids, std::optional<View> topk_weights,
                                        const DispatchOptions& options) {
  return call_async<Batch>(scheduler_, options.stream, options.round_flags, [&](ExchangeImpl& impl) {
    return impl.prepare_dispatch(x, topk_ids, topk_weights, options, /*is_async=*/true);
  });
}

Pending<Batch> Exchange::redispatch_async(const Payload& x, const Batch& batch,
                                          const RedispatchOptions& options) {
  return call_async<Batch>(scheduler_, options.stream, options.round_flags, [&](ExchangeImpl& impl) {
    return impl.prepare_redispatch(x, batch, options, /*is_async=*/true);
  });
}

Pending<Array> Exchange::combine_async(View y, const Batch& batch, const CombineOptions& options) {
  return call_async<Array>(scheduler_, options.stream, options.round_flags, [&](ExchangeImpl& impl) {
    return impl.prepare_combine(y, batch, options, /*is_async=*/true);
  });
}

Gradients Exchange::combine_backward(View out_gradient, std::optional<View> y, const Batch& batch,
                                     Stream stream) {
  return call_blocking(*scheduler_, stream, /*round_flags=*/0, [&](ExchangeImpl& impl) {
    return impl.prepare_combine_backward(out_gradient, y, batch, stream);
  });
}

Gradients Exchange::dispatch_backward(std::optional<View> rows_gradient, std::optional<View> weights_gradient,
                                      const Batch& batch, const CombineOptions& options) {
  return call_blocking(*scheduler_, options.stream, options.round_flags, [&](ExchangeImpl& impl) {
    return impl.prepare_dispatch_backward(rows_gradient, weights_gradient, batch, options);
  });
}

Pending<Gradients> Exchange::combine_backward_async(View out_gradient, const std::optional<Array>& y,
                                                    const Batch& batch, Stream stream) {
  return call_async<Gradients>(scheduler_, stream, /*round_flags=*/0, [&](ExchangeImpl& impl) {
    auto prepared = impl.prepare_combine_backward(out_gradient, y, batch, stream, /*is_async=*/true);
    if (y) prepared.scratch = y->memory();
    return prepared;
  });
}

Pending<Gradients> Exchange::dispatch_backward_async(std::optional<View> rows_gradient,
                                                     std::optional<View> weights_gradient, const Batch& batch,
                                                     const CombineOptions& options) {
  return call_async<Gradients>(scheduler_, options.stream, options.round_flags, [&](ExchangeImpl& impl) {
    return impl.prepare_dispatch_backward(rows_gradient, weights_gradient, batch, options, /*is_async=*/true);
  });
}

RouteTables Exchange::export_route(const Batch& batch) const {
  return scheduler_->get_impl().export_route(batch);
}

Batch Exchange::import_route(const RouteTables& tables, Stream stream) const {
  return scheduler_->get_impl().import_route(tables, stream);
}

uint64_t Exchange::get_round_count() const { return scheduler_->get_round_count(); }

uint64_t Exchange::get_failed_round() const { return scheduler_->get_failed_round(); }

Notification Exchange::notify_dispatch(const Layout& layout, Stream stream) {
  return call_blocking(*scheduler_, stream, /*round_flags=*/0,
                       [&](ExchangeImpl& impl) { return impl.prepare_notify(layout, stream); });
}

uint8_t Exchange::get_round_flags(Stream stream) {
  if (device().is_cuda()) scheduler_->run_after_queued_rounds(stream, [] {});
  return get_backend().context().report->round_flags;
}

Statistics Exchange::statistics(Stream stream) {
  return read_counters(*scheduler_, stream, [&] { return get_backend().get_statistics(); });
}

std::vector<int> Exchange::masked_ranks(Stream stream) {
  return read_counters(*scheduler_, stream, [&] { return get_backend().get_masked_ranks(); });
}

std::vector<int> Exchange::peek_masked_ranks() const { return get_backend().get_masked_ranks(); }

void Exchange::set_sms(int64_t sms) { get_backend().set_sms(check_range("sms", sms, 0, INT32_MAX)); }

void Exchange::invalidate_graphs(Stream stream) {
  scheduler_->run_after_queued_rounds(stream, [&] { get_backend().invalidate_graphs(); });
}

void Exchange::mask(int64_t rank, Stream stream) {
  const Peers& peers = get_backend().context().peers;
  if (!peers.masking) throw std::invalid_argument("a rank can be masked only in an exchange with mask_lost");
  if (check_range("rank", rank, 0, peers.size - 1) == peers.rank)
    throw std::invalid_argument(std::format("rank {} cannot mask itself: close the exchange instead", rank));
  scheduler_->run_after_queued_rounds(stream, [&] { get_backend().mask(static_cast<int32_t>(rank)); });
}

Array Exchange::empty_like(const Batch& batch, Stream stream) const {
  return scheduler_->get_impl().empty_like(batch, stream);
}

void Exchange::refuse(std::string_view reason, Stream stream) { scheduler_->abort_round(reason, stream); }

void Exchange::check(Stream stream) {
  scheduler_->run_after_all_calls(stream, [] {});
}

Device Exchange::device() const { return scheduler_->get_impl().device(); }

const std::vector<int32_t>& Exchange::local_experts() const { return scheduler_->get_impl().local_experts(); }

std::vector<int64_t> Exchange::placement() const { return scheduler_->get_impl().get_placement(); }

void Exchange::close(Stream stream) { scheduler_->close(stream); }

internal::Backend& Exchange::get_backend() const { return scheduler_->get_impl().backend(); }

}  // namespace tokenferry
