// Preparation of combine.
#include <format>

#include "exchange/exchange_impl.hpp"
#include "exchange/validation.hpp"

namespace tokenferry::internal {

// Whether the source ranks should read `y` directly, instead of receiving it through their receive buffers.
bool ExchangeImpl::should_read_in_place(const View& y, const Batch& batch) const {
  const moe::ExchangeParams& params = context_.params;
  const moe::Route& route = batch.handle_->route;
  const int64_t bytes = y.rows * params.row.bytes;
  const bool addressable =
      params.uses_pool ? backend_->batch_pool().contains(y.data, bytes) : config_.single_caller;
  const bool readable = addressable && reinterpret_cast<uintptr_t>(y.data) % 16 == 0;
  // Rows that are still in the caches of the experts' cores are slow to read from another core. So if a token
  // averages two or more rows per rank, the expert's rank sums them first. That does not hold when `y` is
  // `batch.rows`, which may be in the caches of the senders instead.
  const bool prefers_partial_sums = config_.way == Way::automatic && !params.invariant &&
                                    route.row_layout.expand && params.topk >= 2 * context_.peers.size &&
                                    bytes <= backend_->get_max_cached_bytes() && y.data != batch.rows.data();
  return readable && !prefers_partial_sums && !prefers_staging(route.tokens * params.row.bytes);
}

// Validates the biases and `topk_weights`, which the token's source rank applies, and adds them to `call`.
void ExchangeImpl::add_biases_and_weights(moe::Combine& call, const CombineOptions& options,
                                          bool is_async) const {
  const moe::ExchangeParams& params = context_.params;
  for (const std::optional<View>& bias : options.bias) {
    if (!bias) continue;
    if (is_async) throw std::invalid_argument("bias is given, but an asynchronous combine takes none");
    check_array("bias", *bias, {params.row.dtype}, call.route.tokens, params.row.hidden,
                "(the batch's tokens, hidden)");
    check_reachable("bias", *bias);
    call.biases[call.bias_count++] = static_cast<const std::byte*>(bias->data);
  }
  if (!options.topk_weights) return;
  if (!params.invariant || options.by_rank || !call.route.row_layout.expand) {
    throw std::invalid_argument(
        std::format("topk_weights in combine requires invariant=true, expand=true and by_rank=false; got "
                    "invariant={}, expand={}, by_rank={}",
                    params.invariant, call.route.row_layout.expand, options.by_rank));
  }
  check_array("topk_weights", *options.topk_weights, {DType::float32}, call.route.tokens, params.topk,
              "(the batch's tokens, topk)");
  check_reachable("topk_weights", *options.topk_weights);
  call.weights = static_cast<const float*>(options.topk_weights->data);
}

// `out` must not overlap a bias or the first `y_bytes` of `y`, which are read while `out` is written.
Array ExchangeImpl::validate_out(const Array& out, const moe::Combine& call, int64_t y_bytes) const {
  const RowFormat& format = context_.params.row;
  check_array("out", out, {format.dtype}, call.route.tokens, format.hidden, "(the batch's tokens, hidden)");
  check_reachable("out", out);
  const auto overlaps = [out_address = reinterpret_cast<uintptr_t>(out.data()), &out](const void* data,
                                                                                      int64_t bytes) {
    const auto address = reinterpret_cast<uintptr_t>(data);
    return std::max(out_address, address) < std::min(out_address + out.bytes(), address + bytes);
  };
  bool is_aliased = overlaps(call.y, y_bytes);
  for (int32_t i = 0; i < call.bias_count; ++i) is_aliased |= overlaps(call.biases[i], out.bytes());
  if (is_aliased) throw std::invalid_argument("out shares memory with y or a bias, but must have its own");
  return out;
}

Prepared<Array> ExchangeImpl::prepare_combine(const View& y, const Batch& batch,
                                              const CombineOptions& options, bool is_async) {
  const RowFormat& format = context_.params.row;
  const DispatchHandle& handle = get_handle(batch);
  const int64_t tokens = handle.route.tokens;
  check_array("y", y, {format.dtype}, handle.rows, format.hidden, "(the batch's rows, hidden)");
  check_reachable("y", y);
  moe::Combine call{static_cast<const std::byte*>(y.data), moe::TransferMode::direct, handle.route, nullptr};
  call.by_rank = options.by_rank;
  if (is_async || call.by_rank || !should_read_in_place(y, batch))
    call.transfer_mode = call.get_send_mode(context_.params);
  add_biases_and_weights(call, options, is_async);
  Array out = options.out ? validate_out(*options.out, call, is_async ? 0 : y.rows * format.bytes)
                          : memory_.allocate({format.dtype, tokens, format.hidden}, options.stream);
  call.out = get_kernel_pointer(out);
  record_use(handle, options.stream);
  Array weights_copy;
  if (is_async && call.weights != nullptr) {
    weights_copy = memory_.allocate({DType::float32, tokens, context_.params.topk}, options.stream);
    call.saved_weights = get_kernel_pointer<float>(weights_copy);
  }
  if (backend_->is_memory_limited()) backend_->check_staging_memory({backend_.get(), call}, is_async);
  return {.rank_call = {backend_.get(), call},
          .result = std::move(out),
          .handle = batch.handle_,
          .scratch = weights_copy.memory()};
}

}  // namespace tokenferry::internal
