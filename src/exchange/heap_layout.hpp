// The offsets of everything in an exchange's heap except the pools. Used by the backends and plan_memory().
#pragma once

#include "exchange/config.hpp"

namespace tokenferry::internal {

struct HeapLayout {
  // Bytes reserved in a GPU heap for the KernelContext.
  static constexpr int64_t kKernelContextBytes = 1024;

  HeapLayout(const ExchangeConfig& config, int32_t ranks, bool any_queued);

  // Worst-case sizes on the rank with the most experts: of one batch, and of one route plus one combine
  // output.
  int64_t get_batch_bytes(int64_t align) const;
  int64_t get_result_bytes() const;
  // Four batches at DeepGEMM's row alignment of 128, and at least 16 MiB.
  int64_t get_default_gpu_pool_bytes() const { return std::max(4 * get_batch_bytes(128), int64_t{16} << 20); }
  int64_t get_gpu_pool_bytes(const ExchangeConfig& config) const {
    if (!config.params.uses_pool) return 0;
    return config.pool_bytes > 0 ? config.pool_bytes : get_default_gpu_pool_bytes();
  }

  moe::Context context{};  // the backend sets `peers`, `placement.table` and `report`
  int32_t max_partitions;
  int32_t max_local_experts = 0;
  Symmetric<std::byte> kernel_context;
  Symmetric<std::byte*> bases;
  Symmetric<int32_t> placement_table;
  OffsetAllocator heap_offsets;  // everything up to the end of the receive buffers
  OffsetAllocator
      heap_and_send_buffer_offsets;  // `buffers` plus the send buffers, which a GPU keeps in the host mirror
};

}  // namespace tokenferry::internal
