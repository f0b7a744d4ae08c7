// Preparation of combine_backward and dispatch_backward.
#include "exchange/exchange_impl.hpp"
#include "exchange/validation.hpp"

namespace tokenferry::internal {

Prepared<Gradients> ExchangeImpl::prepare_combine_backward(const View& gradient, const std::optional<View>& y,
                                                           const Batch& batch, Stream stream, bool is_async) {
  const RowFormat& format = context_.params.row;
  const DispatchHandle& handle = get_handle(batch);
  check_array("the gradient", gradient, {format.dtype}, handle.route.tokens, format.hidden,
              "that of combine's result");
  if (y) {
    if (!handle.route.row_layout.expand)
      throw std::invalid_argument(
          "y is given, but combine does not use the weights of a batch that is not expanded");
    check_array("y", *y, {format.dtype}, handle.rows, format.hidden, "(the batch's rows, hidden)");
    check_reachable("y", *y);
  }
  moe::TokenSender sender =
      make_sender(gradient, moe::PayloadFormat::from_row(format, Quantization::none), handle.route, true);
  if (!is_async) sender.local_transfer_mode = moe::TransferMode::direct;
  record_use(handle, stream);

  // So that dispatch_backward can read in place.
  const Array rows = memory_.allocate_rows(handle.rows, handle.rows, stream);
  Gradients result{rows, {}};
  moe::CombineBackward call{sender, handle.rows, get_kernel_pointer(rows), nullptr, nullptr};
  if (y) {
    result.weights = memory_.allocate({DType::float32, handle.rows}, stream);
    call.y = static_cast<const std::byte*>(y->data);
    call.weights_gradient = get_kernel_pointer<float>(*result.weights);
  }
  const RankCall rank_call{backend_.get(), call};
  backend_->check_staging_memory(rank_call, is_async);
  return {.rank_call = rank_call, .result = std::move(result), .handle = batch.handle_};
}

Prepared<Gradients> ExchangeImpl::prepare_dispatch_backward(const std::optional<View>& rows,
                                                            const std::optional<View>& weights,
                                                            const Batch& batch, const CombineOptions& options,
                                                            bool is_async) {
  const Stream stream = options.stream;
  const DispatchHandle& handle = get_handle(batch);
  const int64_t topk = context_.params.topk;
  if (weights) {
    check_array("the weights' gradient", *weights, {DType::float32}, handle.rows,
                handle.route.row_layout.expand ? 1 : topk, "that of batch.weights");
    check_reachable("the weights' gradient", *weights);
  }
  Gradients result;
  std::shared_ptr<void> scratch;
  moe::Combine call{nullptr, moe::TransferMode::staged, handle.route, nullptr};  // sends no rows
  record_use(handle, stream);
  if (rows) {
    Prepared<Array> sum = prepare_combine(*rows, batch, options, is_async);
    scratch = std::move(sum.scratch);
    call = std::get<moe::Combine>(sum.rank_call.call);
    result.rows = std::move(sum.result);
  }
  result.weights = memory_.allocate({DType::float32, handle.route.tokens, topk}, stream);
  call.backward = true;
  call.weight_gradients = {weights ? static_cast<const float*>(weights->data) : nullptr,
                           get_kernel_pointer<float>(*result.weights)};
  return {.rank_call = {backend_.get(), call},
          .result = std::move(result),
          .handle = batch.handle_,
          .scratch = std::move(scratch)};
}

}  // namespace tokenferry::internal
