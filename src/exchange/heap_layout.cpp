// Computes the heap offsets and the worst-case result sizes of an exchange.
#include "exchange/heap_layout.hpp"

#include "backend/cuda/kernels/grid.hpp"
#include "memory/pool.hpp"
#include "moe/route.hpp"

namespace tokenferry::internal {

static_assert(moe::kLeaseAlignment == Pool::kAlignment);

HeapLayout::HeapLayout(const ExchangeConfig& config, int32_t ranks, bool any_queued)
    : max_partitions(config.max_workers), heap_offsets(make_offset_allocator(ranks)) {
  const bool on_gpu = config.device.is_cuda();
  const int64_t page_bytes = on_gpu ? Pool::kAlignment : kChunkBytes;
  const moe::Placement placement{config.experts, ranks, config.placement_table.data()};
  for (int32_t rank = 0; rank < ranks; ++rank)
    max_local_experts = std::max(max_local_experts, placement.get_expert_count(rank));

  context.params = config.params;
  context.placement = {config.experts, ranks, nullptr};
  if (on_gpu) {
    max_partitions = cuda::get_max_partitions(placement.get_bin_count());
    kernel_context = heap_offsets.allocate<std::byte>(kKernelContextBytes);
    bases = heap_offsets.allocate<std::byte*>(ranks);
    placement_table = heap_offsets.allocate<int32_t>(std::ssize(config.placement_table));
  }
  context.allocate_offsets(heap_offsets, max_partitions, page_bytes);
  heap_and_send_buffer_offsets = heap_offsets;
  const int64_t rows_per_token = config.params.invariant && !on_gpu ? config.params.topk : 1;
  if (any_queued)
    context.allocate_send_buffer_offsets(heap_and_send_buffer_offsets, rows_per_token, page_bytes);
}

int64_t HeapLayout::get_batch_bytes(int64_t align) const {
  const moe::ExchangeParams& params = context.params;
  const auto get_bytes = [&](bool expand) {
    const int64_t rows =
        std::min<int64_t>(context.get_max_rows(max_local_experts, align, expand), params.capacity);
    const auto get_output_bytes = [&](Quantization quantization) {
      return moe::PooledOutput(moe::PayloadFormat::from_row(params.row, quantization), rows).bytes;
    };
    const int64_t words_per_row = 3 + (expand ? 1 : 2 * params.topk);  // sources, weights and expert_ids
    return rows * words_per_row * int64_t{sizeof(int32_t)} +
           std::min(context.get_max_recv_tokens(), rows) * moe::Route::get_recv_bytes_per_token(params.topk) +
           std::max(get_output_bytes(Quantization::none), get_output_bytes(Quantization::fp8));
  };
  return std::max(get_bytes(true), get_bytes(false));
}

int64_t HeapLayout::get_result_bytes() const {
  const int64_t ranks = context.placement.ranks;
  const int64_t count_words = max_local_experts * (1 + ranks) + ranks * ranks;  // moe::BatchCounts
  return count_words * int64_t{sizeof(int32_t)} +
         moe::Route::get_bytes(context, max_local_experts, context.params.max_tokens) +
         context.params.max_tokens * context.params.row.bytes;
}

}  // namespace tokenferry::internal
