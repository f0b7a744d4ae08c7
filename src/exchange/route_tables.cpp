// Creates the handle of a route from its tables, for a new dispatch or from an exported route.
#include "base/limits.hpp"
#include "exchange/exchange_impl.hpp"
#include "exchange/validation.hpp"

namespace tokenferry::internal {

std::shared_ptr<DispatchHandle> ExchangeImpl::make_handle(Batch& batch, Array send_tables,
                                                          int64_t token_count, moe::RowLayout row_layout,
                                                          Stream stream) const {
  auto handle = std::make_shared<DispatchHandle>(id_, memory_.get_allocation_site(stream));
  handle->route = moe::Route::from_memory(get_kernel_pointer(send_tables), context_,
                                          std::ssize(local_experts_), token_count, row_layout);
  handle->send_tables = std::move(send_tables);
  if (context_.params.masking) {
    batch.incomplete = memory_.allocate({DType::boolean, token_count}, stream);
    handle->incomplete_memory = batch.incomplete->memory();
    handle->route.incomplete = get_kernel_pointer<bool>(*batch.incomplete);
  }
  batch.handle_ = handle;
  return handle;
}

RouteTables ExchangeImpl::export_route(const Batch& batch) const {
  const DispatchHandle& handle = get_handle(batch);
  const moe::RowLayout layout = handle.route.row_layout;
  return {handle.send_tables, handle.recv_tables, handle.route.tokens, handle.rows,
          layout.align,       layout.expand,      handle.is_static,    layout.stride};
}

Batch ExchangeImpl::import_route(const RouteTables& tables, Stream stream) const {
  constexpr uintptr_t kTableAlignment = alignof(moe::SlotRoute);
  const int64_t topk = context_.params.topk;
  check_range("token_count", tables.token_count, 0, context_.params.max_tokens);
  check_range("row_count", tables.row_count, 0, context_.params.capacity);
  if (tables.send_tables.bytes() !=
          moe::Route::get_bytes(context_, std::ssize(local_experts_), tables.token_count) ||
      tables.recv_tables.bytes() % moe::Route::get_recv_bytes_per_token(topk) != 0 ||
      (reinterpret_cast<uintptr_t>(tables.send_tables.data()) |
       reinterpret_cast<uintptr_t>(tables.recv_tables.data())) %
              kTableAlignment !=
          0) {
    throw std::invalid_argument("the route tables do not have the size and alignment of this exchange's");
  }
  check_reachable("send_tables", tables.send_tables);
  check_reachable("recv_tables", tables.recv_tables);

  Batch batch;
  const auto handle = make_handle(
      batch, tables.send_tables, tables.token_count,
      validate_row_layout({.align = tables.align, .expand = tables.expand, .stride = tables.stride}), stream);
  handle->rows = tables.row_count;
  handle->is_static = tables.is_static;
  handle->recv_tables = tables.recv_tables;
  handle->route.set_recv_tables(get_kernel_pointer(tables.recv_tables), tables.recv_tables.bytes(), topk);
  return batch;
}

}  // namespace tokenferry::internal
