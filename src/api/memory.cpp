// plan_memory(): computes the sizes from the same HeapLayout that the backends allocate.
#include "tokenferry/memory.hpp"

#include "backend/cpu/executor.hpp"
#include "base/limits.hpp"
#include "exchange/heap_layout.hpp"

namespace tokenferry {

MemoryPlan plan_memory(int64_t num_ranks, const ExchangeOptions& options, const PlanOptions& plan) {
  const internal::ExchangeConfig config =
      internal::make_config(num_ranks, cpu::kMaxDefaultWorkers, options, /*lockstep=*/false);
  const internal::HeapLayout layout(config, static_cast<int32_t>(num_ranks), plan.queued);
  const bool on_gpu = options.device.is_cuda();

  MemoryPlan memory{};
  memory.buffer_bytes = layout.heap_offsets.bytes();
  memory.batch_bytes = layout.get_batch_bytes(check_range("align", plan.align, 1, kMaxAlign));
  if (on_gpu) {
    memory.pool_bytes = layout.get_gpu_pool_bytes(config);
  } else if (config.params.uses_pool) {
    memory.pool_bytes = config.pool_bytes > 0 ? config.pool_bytes : memory.batch_bytes;
  }
  memory.result_bytes = layout.get_result_bytes();
  if (plan.queued)
    memory.network_bytes = layout.heap_and_send_buffer_offsets.bytes() - (on_gpu ? 0 : memory.buffer_bytes);
  return memory;
}

}  // namespace tokenferry
