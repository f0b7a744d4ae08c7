// Preparation of dispatch and redispatch, and allocation of a dynamic batch once its row count is known.
#include <format>

#include "base/limits.hpp"
#include "exchange/exchange_impl.hpp"
#include "exchange/payload_validation.hpp"
#include "exchange/validation.hpp"

namespace tokenferry::internal {

using moe::TransferMode;

// Tokens for the rank's own experts are copied directly to their output rows once the headers have arrived.
// They are staged instead if `x` may be gone by then (`is_async`), or if they would be quantized twice.
moe::TokenSender ExchangeImpl::make_sender(const Payload& x, const moe::PayloadFormat& payload_format,
                                           const moe::Route& route, bool is_async) const {
  check_reachable("x", x.rows);
  if (x.scales) check_reachable("scales", *x.scales);
  const bool staged = prefers_staging(route.tokens * payload_format.staged_bytes());
  const bool all_staged = is_async || (payload_format.quantization != Quantization::none &&
                                       context_.peers.size > 1 && (staged || context_.peers.any_queued()));
  return {static_cast<const std::byte*>(x.rows.data),
          x.scales ? static_cast<const std::byte*>(x.scales->data) : nullptr,
          payload_format,
          staged || all_staged ? TransferMode::staged : TransferMode::direct,
          all_staged ? TransferMode::staged : TransferMode::direct,
          route};
}

// Peers write to the rows only after they have this rank's header, so the whole batch is cleared before that.
void ExchangeImpl::clear_unused_rows(const Batch& batch, Stream stream) const {
  memory_.fill(batch.rows, 0, stream);
  memory_.fill(batch.scales, 0, stream);
}

moe::BatchCounts ExchangeImpl::allocate_counts(Batch& batch, bool expand, Stream stream) const {
  const int64_t expert_count = std::ssize(local_experts_);
  const int64_t rank_count = context_.peers.size;
  batch.tokens_per_expert = memory_.allocate({DType::int32, expert_count}, stream);
  batch.rank_ends = memory_.allocate({DType::int32, rank_count, rank_count}, stream);
  if (expand) batch.ends = memory_.allocate({DType::int32, expert_count, rank_count}, stream);
  return {get_kernel_pointer<int32_t>(batch.tokens_per_expert),
          batch.ends ? get_kernel_pointer<int32_t>(*batch.ends) : nullptr,
          get_kernel_pointer<int32_t>(batch.rank_ends)};
}

// Allocates the per-row arrays of `batch` for `handle.rows` rows, and the receive tables.
moe::RecvMetadata ExchangeImpl::allocate_metadata(Batch& batch, DispatchHandle& handle,
                                                  int64_t recv_token_count, Stream stream) const {
  const int32_t topk = context_.params.topk;
  const bool expand = handle.route.row_layout.expand;
  batch.sources = memory_.allocate({DType::int32, handle.rows, 3}, stream);
  batch.weights = memory_.allocate(
      {DType::float32, handle.rows, expand ? std::nullopt : std::optional<int64_t>(topk)}, stream);
  if (!expand) batch.expert_ids = memory_.allocate({DType::int32, handle.rows, topk}, stream);
  handle.recv_tables =
      memory_.allocate({DType::uint8, recv_token_count * moe::Route::get_recv_bytes_per_token(topk)}, stream);
  handle.route.set_recv_tables(get_kernel_pointer(handle.recv_tables), handle.recv_tables.bytes(), topk);
  return {handle.rows, expand ? 0 : topk, get_kernel_pointer<moe::Source>(batch.sources),
          get_kernel_pointer<float>(batch.weights),
          batch.expert_ids ? get_kernel_pointer<int32_t>(*batch.expert_ids) : nullptr};
}

moe::RowLayout ExchangeImpl::validate_row_layout(const DispatchOptions& options) const {
  check_range("align", options.align, 1, kMaxAlign);
  if (!options.expand && options.align != 1)
    throw std::invalid_argument(
        std::format("align is {}, but rows that are not expanded have no padding", options.align));
  const int64_t capacity = context_.params.capacity;
  check_range("static_rows", options.static_rows, 0, capacity);
  if (options.stride != 0) {
    check_range("stride", options.stride, 0, capacity / std::max<int64_t>(std::ssize(local_experts_), 1));
    if (!options.expand || options.align != 1 || options.static_rows != 0) {
      throw std::invalid_argument(
          std::format("stride is {}, so expand must be true, align 1 and static_rows 0", options.stride));
    }
  }
  return {static_cast<int32_t>(options.align), options.expand, static_cast<int32_t>(options.stride)};
}

void ExchangeImpl::prepare_column_major_scales(moe::Dispatch& call, Batch& batch,
                                               const DispatchOptions& options) const {
  check_range("scale_layout", static_cast<int64_t>(options.scale_layout), 0,
              static_cast<int64_t>(ScaleLayout::ue8m0));
  call.columns.is_ue8m0 = options.scale_layout == ScaleLayout::ue8m0;
  if (options.stride == 0 || (options.quantize != Quantization::fp8_pow2 &&
                              (call.columns.is_ue8m0 || options.quantize != Quantization::fp8))) {
    throw std::invalid_argument(
        call.columns.is_ue8m0 ? "scale_layout is ue8m0, which needs a stride and quantize=fp8_pow2"
                              : "scale_layout is columns, which needs a stride and quantize=fp8 or fp8_pow2");
  }
  const int64_t columns =
      std::ssize(local_experts_) *
      call.columns.get_word_count(call.sender.payload_format.scale_bytes / int32_t{sizeof(float)});
  batch.scales = memory_.allocate(
      {call.columns.is_ue8m0 ? DType::int32 : DType::float32, columns, options.stride}, options.stream);
  call.columns.out = get_kernel_pointer<uint32_t>(*batch.scales);
}

Prepared<Batch> ExchangeImpl::prepare_dispatch(const Payload& x, const View& ids,
                                               const std::optional<View>& weights,
                                               const DispatchOptions& options, bool is_async) {
  const moe::ExchangeParams& params = context_.params;
  const int64_t expert_count = std::ssize(local_experts_);
  const moe::Routing routing = validate_routing(ids, weights, params.topk);
  Batch batch;
  const moe::PayloadFormat payload_format = validate_payload(
      params, device(), x, options.quantize, routing.tokens, "(rows of topk_ids, hidden)", batch);
  check_token_count(routing.tokens);
  if (options.token_limit != 0)
    check_range("token_limit", options.token_limit, routing.tokens, params.max_tokens);
  const moe::RowLayout row_layout = validate_row_layout(options);
  const bool is_static = options.static_shape || options.static_rows > 0 || options.stride > 0;
  check_reachable("topk_ids", ids);
  if (weights) check_reachable("topk_weights", *weights);
  if (!is_static && backend_->is_capturing(options.stream)) {
    throw std::invalid_argument(
        "only a static dispatch can be captured: any other waits for its number of rows");
  }

  const std::shared_ptr<DispatchHandle> handle = make_handle(
      batch,
      memory_.allocate({DType::uint8, moe::Route::get_bytes(context_, expert_count, routing.tokens)},
                       options.stream),
      routing.tokens, row_layout, options.stream);
  handle->is_static = is_static;
  moe::Dispatch call{make_sender(x, payload_format, handle->route, is_async), routing,
                     allocate_counts(batch, options.expand, options.stream),
                     static_cast<int32_t>(options.token_limit)};

  int64_t max_rows = options.stride > 0 ? expert_count * options.stride : options.static_rows;
  if (options.stride == 0 && max_rows == 0)
    max_rows = std::min<int64_t>(context_.get_max_rows(expert_count, options.align, options.expand),
                                 params.capacity);
  const int64_t sent_bytes = int64_t{routing.tokens} * params.topk * payload_format.staged_bytes();
  const bool zeroes_unused_rows = is_static && options.zero_unused_rows;
  if (is_static) {
    handle->rows = max_rows;
    // In a header, static_rows == 0 means a dynamic shape. `max_rows` is 0 only on a rank without experts,
    // which receives no rows, so 1 is safe there.
    call.static_rows = static_cast<int32_t>(std::max<int64_t>(max_rows, 1));
    call.metadata =
        allocate_metadata(batch, *handle, std::min(context_.get_max_recv_tokens(), max_rows), options.stream);
    call.sender.route = handle->route;
    call.output = memory_.allocate_output(batch, payload_format, max_rows, zeroes_unused_rows ? max_rows : 0,
                                          options.stream);
    if (params.uses_pool && backend_->is_memory_limited()) {
      *handle->route.summary = {};  // for get_valid_row_count(), until the round has written it
      call.writable_bytes = backend_->batch_pool().get_writable_bytes(
          call.output.rows, moe::PooledOutput(payload_format, max_rows).bytes, sent_bytes);
    }
  }
  std::shared_ptr<void> row_scales;
  if (options.scale_layout != ScaleLayout::rows) {
    if (batch.scales) row_scales = batch.scales->memory();
    prepare_column_major_scales(call, batch, options);
  }
  if (zeroes_unused_rows) clear_unused_rows(batch, options.stream);
  if (zeroes_unused_rows && options.stride > 0) {  // the kernels do this for the other layouts
    memory_.fill(batch.weights, 0, options.stream);
    memory_.fill(batch.sources, UINT8_MAX, options.stream);
  }
  if (backend_->is_memory_limited()) backend_->check_staging_memory({backend_.get(), call}, is_async);
  // Reserve last: an exception after this point would leak the reservation.
  if (!is_static && params.uses_pool) {
    call.reservation = backend_->batch_pool().reserve(
        std::max(moe::PooledOutput(payload_format, max_rows).bytes, moe::kLeaseAlignment), sent_bytes);
  }
  return {.rank_call = {backend_.get(), call},
          .result = std::move(batch),
          .report_phase = is_static ? std::nullopt : std::optional(moe::kReceive),
          .scratch = std::move(row_scales)};
}

// The peers are already past the plan phase, so an allocation failure cannot abort the round. It is stored,
// and thrown after the round.
void ExchangeImpl::complete_from_report(Prepared<Batch>& prepared, Stream stream) {
  auto& call = std::get<moe::Dispatch>(prepared.rank_call.call);
  Batch& batch = prepared.result;
  auto& handle = const_cast<DispatchHandle&>(*batch.handle_);  // not shared yet
  handle.rows = context_.report->rows;
  const Reservation reservation = std::exchange(call.reservation, {});
  try {
    call.output = memory_.allocate_output(batch, call.sender.payload_format, handle.rows, handle.rows, stream,
                                          &reservation);
    call.metadata = allocate_metadata(batch, handle, context_.report->recv_tokens, stream);
    call.sender.route = handle.route;
  } catch (...) {
    prepared.allocation_error = std::current_exception();
    call.allocation_failed = true;
  }
}

Prepared<Batch> ExchangeImpl::prepare_redispatch(const Payload& x, const Batch& batch,
                                                 const RedispatchOptions& options, bool is_async) {
  const DispatchHandle& handle = get_handle(batch);
  Batch result = batch.route();
  const moe::PayloadFormat payload_format =
      validate_payload(context_.params, device(), x, options.quantize, handle.route.tokens,
                       "(the batch's tokens, hidden)", result);
  const moe::TokenSender sender = make_sender(x, payload_format, handle.route, is_async);
  record_use(handle, options.stream);
  const bool zeroes_unused_rows = handle.is_static && options.zero_unused_rows;
  const int64_t written_row_count = zeroes_unused_rows ? handle.rows : get_valid_row_count(handle);
  const RankCall rank_call{backend_.get(),
                           moe::Redispatch{sender,
                                           memory_.allocate_output(result, payload_format, handle.rows,
                                                                   written_row_count, options.stream),
                                           handle.rows}};
  if (zeroes_unused_rows) clear_unused_rows(result, options.stream);
  backend_->check_staging_memory(rank_call, is_async);
  return {rank_call, std::move(result)};
}

}  // namespace tokenferry::internal
