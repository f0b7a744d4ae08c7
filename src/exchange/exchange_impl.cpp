// ExchangeImpl: construction, shared checks, stream tracking of results, and notify_dispatch.
#include "exchange/exchange_impl.hpp"

#include <format>

#include "backend/cpu/cpu_backend.hpp"
#include "backend/cuda/cuda_support.hpp"

namespace tokenferry::internal {

namespace {

std::atomic<uint64_t> exchange_count = 0;

}  // namespace

ExchangeImpl::ExchangeImpl(const Group& group, const ExchangeOptions& options, bool lockstep)
    : group_(group),
      config_(agree_on_config(*group.group_impl(), options, lockstep)),
      backend_(
          (config_.device.is_cuda() ? make_cuda_backend : make_cpu_backend)(*group.group_impl(), config_)),
      context_(backend_->context()),
      id_(++exchange_count),
      memory_(*backend_, config_.device, options.allocator) {
  const moe::Placement placement{config_.experts, group.size(), config_.placement_table.data()};
  const int32_t* experts = placement.get_experts(group.rank());
  local_experts_.assign(experts, experts + placement.get_expert_count(group.rank()));
  if (!config_.tracing.directory.empty())
    statistics_writer_ = std::make_unique<StatisticsWriter>(*backend_, config_);
}

void ExchangeImpl::check_token_count(int64_t tokens) const {
  if (tokens > context_.params.max_tokens) {
    throw std::invalid_argument(std::format("rank {} passed {} tokens, but max_tokens is {}",
                                            context_.peers.rank, tokens, context_.params.max_tokens));
  }
}

void ExchangeImpl::check_reachable(std::string_view name, const View& array) const {
  if (array.rows > 0 && array.columns > 0) backend_->check_reachable(name, array.data);
}

const DispatchHandle& ExchangeImpl::get_handle(const Batch& batch) const {
  if (!batch.handle_ || batch.handle_->exchange_id != id_) {
    throw std::invalid_argument("the batch was not made by this exchange");
  }
  return *batch.handle_;
}

// Only a memory limit needs the exact count, which on a GPU the host does not know.
int64_t ExchangeImpl::get_valid_row_count(const DispatchHandle& handle) const {
  return handle.is_static && backend_->is_memory_limited() ? handle.route.summary->rows : handle.rows;
}

bool ExchangeImpl::prefers_staging(int64_t bytes) const {
  return config_.way == Way::staged ||
         (config_.way == Way::automatic && bytes <= backend_->get_max_staged_bytes());
}

void ExchangeImpl::cancel_reservation(const RankCall& rank_call) const {
  const auto* dispatch = std::get_if<moe::Dispatch>(&rank_call.call);
  if (dispatch != nullptr && context_.params.uses_pool && dispatch->static_rows == 0)
    backend_->batch_pool().cancel_reservation(dispatch->reservation);
}

void ExchangeImpl::record_use(const Batch& batch, AllocationSite site, Stream stream) const {
  record_use(batch.rows, site, stream);
  if (batch.scales) record_use(*batch.scales, site, stream);
  // A redispatch shares the remaining arrays with the original dispatch, so they have that dispatch's site.
  const DispatchHandle& handle = *batch.handle_;
  for (const Array* array : {&batch.tokens_per_expert, &batch.sources, &batch.weights, &batch.rank_ends})
    record_use(*array, handle.site, stream);
  if (batch.ends) record_use(*batch.ends, handle.site, stream);
  if (batch.expert_ids) record_use(*batch.expert_ids, handle.site, stream);
  record_use(handle, stream);
}

void ExchangeImpl::record_use(const Array& array, AllocationSite site, Stream stream) const {
  memory_.record_use(array.memory(), site, stream);
}

void ExchangeImpl::record_use(const Gradients& gradients, AllocationSite site, Stream stream) const {
  if (gradients.rows) record_use(*gradients.rows, site, stream);
  if (gradients.weights) record_use(*gradients.weights, site, stream);
}

void ExchangeImpl::record_use(const DispatchHandle& handle, Stream stream) const {
  if (!device().is_cuda()) return;
  for (const auto* memory :
       {&handle.send_tables.memory(), &handle.recv_tables.memory(), &handle.incomplete_memory})
    memory_.record_use(*memory, handle.site, stream);
}

Array ExchangeImpl::empty_like(const Batch& batch, Stream stream) const {
  backend_->heap().check_open();
  const DispatchHandle& handle = get_handle(batch);
  Array rows = memory_.allocate_rows(handle.rows, get_valid_row_count(handle), stream);
  if (context_.params.uses_pool)
    backend_->order_stream(stream);  // after the previous user of this pool memory
  return rows;
}

Prepared<Notification> ExchangeImpl::prepare_notify(const Layout& layout, Stream stream) {
  const int64_t expert_count = context_.placement.experts;
  const int64_t rank_count = context_.peers.size;
  const int64_t local_expert_count = std::ssize(local_experts_);
  const int64_t tokens = layout.send_token_idx.rows();
  if (layout.tokens_per_expert.rows() != expert_count || layout.tokens_per_rank.rows() != rank_count ||
      layout.send_token_idx.columns() != context_.params.topk) {
    throw std::invalid_argument(std::format(
        "the layout is for {} experts, {} ranks and top-{}, but the exchange has {}, {} and top-{}",
        layout.tokens_per_expert.rows(), layout.tokens_per_rank.rows(), layout.send_token_idx.columns(),
        expert_count, rank_count, context_.params.topk));
  }
  check_token_count(tokens);
  const Device layout_device = layout.tokens_per_expert.device();
  if (layout_device.kind != device().kind || layout_device.index != device().index) {
    throw std::invalid_argument("the layout is not on the exchange's device");
  }
  if (backend_->is_capturing(stream))
    throw std::invalid_argument(
        "notify_dispatch cannot be captured: it synchronizes the stream to read its totals");

  Notification result;
  const auto allocate_int32 = [&](Array& array, int64_t length) {
    array = memory_.allocate({DType::int32, length}, stream);
    return get_kernel_pointer<int32_t>(array);
  };
  const moe::Notify call{static_cast<int32_t>(tokens),
                         layout.tokens_per_expert.values<int32_t>().data(),
                         allocate_int32(result.send_offset, expert_count),
                         allocate_int32(result.recv_count, local_expert_count * rank_count),
                         allocate_int32(result.recv_offset, local_expert_count * rank_count),
                         allocate_int32(result.put_offset, expert_count * rank_count),
                         allocate_int32(result.recv_tokens_per_expert, local_expert_count)};
  return {{backend_.get(), call}, std::move(result), moe::kPhaseCount};
}

void ExchangeImpl::complete_from_report(Prepared<Notification>& prepared, Stream) {
  prepared.result.total_recv_tokens = context_.report->rows;
  prepared.result.max_batch = context_.report->max_batch;
}

}  // namespace tokenferry::internal
