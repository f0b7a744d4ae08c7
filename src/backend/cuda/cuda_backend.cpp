// Sets up the CUDA backend of an exchange: its heap, kernel context and batch pool.
#include "backend/cuda/cuda_backend.hpp"

#include <algorithm>

#include "backend/cuda/cuda_support.hpp"
#include "exchange/heap_layout.hpp"

namespace tokenferry::internal {
namespace {

int count_ranks_on_gpu(const std::vector<cuda::DeviceInfo>& devices, const cuda::DeviceInfo& own) {
  return static_cast<int>(std::ranges::count_if(
      devices, [&](const cuda::DeviceInfo& device_info) { return device_info.shares_gpu(own); }));
}

// The default is limited to a quarter of each GPU's total memory. Free memory is a poor measure, since
// PyTorch caches what it frees.
int64_t get_pool_bytes(const ExchangeConfig& config, const HeapLayout& layout,
                       const std::vector<cuda::DeviceInfo>& devices) {
  int64_t bytes = layout.get_gpu_pool_bytes(config);
  if (config.pool_bytes > 0) return bytes;
  for (const cuda::DeviceInfo& device_info : devices)
    bytes = std::min(bytes, device_info.memory_bytes / 4 / count_ranks_on_gpu(devices, device_info));
  return bytes;
}

// CUDA does not guarantee that two kernels of one process run concurrently, so neither may wait for the
// other.
bool any_ranks_share_context(const std::vector<cuda::DeviceInfo>& devices) {
  return std::ranges::any_of(devices, [&](const cuda::DeviceInfo& a) {
    return std::ranges::count_if(devices, [&](const cuda::DeviceInfo& b) {
             return a.process == b.process && a.shares_gpu(b);
           }) > 1;
  });
}

int32_t get_stage_bytes(int gpu) {
  if (cuda::get_attribute(cudaDevAttrComputeCapabilityMajor, gpu) < 9) return 0;
  return cuda::get_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu) >= 132 << 10 ? 4096 : 2048;
}

// A lease of the batch pool. Peers write to the pool only after this rank's next kernel has started, so
// release() orders that kernel after the lease's streams.
class PoolBlock final : public cuda::MemoryBlock {
 public:
  PoolBlock(int gpu, Lease lease, int64_t bytes, Stream stream,
            const std::shared_ptr<cuda::StreamOrder>& order)
      : MemoryBlock(gpu, lease.get(), bytes, stream), lease_(std::move(lease)), order_(order) {}

 private:
  void release(std::span<const cudaStream_t> streams, const std::shared_ptr<MemoryBlock>&) override {
    if (const auto order = order_.lock()) order->add_streams(streams);
  }

  Lease lease_;
  std::weak_ptr<cuda::StreamOrder> order_;
};

}  // namespace

CudaBackend::CudaBackend(GroupImpl& group_impl, const ExchangeConfig& config,
                         const std::vector<cuda::DeviceInfo>& devices)
    : gpu_(config.device.index) {
  const cuda::DeviceGuard device_guard(gpu_);
  // Queued traffic goes through host memory, so the proxy makes no CUDA call, which could block on a kernel
  // that is waiting for the proxy.
  const HeapLayout layout(config, group_impl.size(), group_impl.any_queued());
  context_ = layout.context;
  OffsetAllocator front(layout.kernel_context.offset_bytes);
  const auto kernel_context = front.allocate<KernelContext>(1);
  const auto grid_barrier = front.allocate<cuda::GridBarrier>(1);
  const auto launch_state = front.allocate<cuda::LaunchState>(1);
  static_assert(round_up(sizeof(KernelContext), kCacheLinePairBytes) + 2 * kCacheLinePairBytes <=
                HeapLayout::kKernelContextBytes);
  const auto table = layout.placement_table;
  OffsetAllocator device = layout.heap_offsets;
  const auto pool = device.allocate<std::byte>(
      round_up(get_pool_bytes(config, layout, devices), Pool::kAlignment), Pool::kAlignment);
  OffsetAllocator pinned;
  const auto report = pinned.allocate<moe::Report>(1);
  const auto rank_errors = pinned.allocate<moe::RankError>(group_impl.size());
  const auto outputs = pinned.allocate<moe::Output>(group_impl.size());
  heap_ = std::make_shared<cuda::DeviceHeap>(
      group_impl, kCreateExchange, gpu_, devices,
      cuda::DeviceHeap::Sizes{device.bytes(),
                              context_.recv_buffers.all.offset_bytes,
                              pinned.bytes(),
                              {},
                              layout.heap_and_send_buffer_offsets.bytes()});

  open_heap_ = {heap_.get(), [heap = heap_](void*) { heap->close_without_graphs(); }};

  std::byte* base = heap_->base();
  const DevicePeers& peers = *heap_->device_peers();
  context_.peers = static_cast<const Peers&>(peers);
  tables_bytes_ = context_.histograms.offset_bytes - kernel_context.offset_bytes;
  context_.peers.masking = config.params.masking;
  context_.placement.table = table.in(base);
  context_.report = report.in(heap_->pinned());
  context_.rank_errors = rank_errors.in(heap_->pinned());
  context_.outputs = outputs.in(heap_->pinned());
  kernel_context_ = kernel_context.in(base);
  launch_state_ = launch_state.in(base);
  if (!config.single_caller && any_ranks_share_context(devices)) stepper_.emplace(*heap_, context_);
  group_impl.agree(kCreateExchange, [&] {
    total_sms_ = cuda::get_attribute(cudaDevAttrMultiProcessorCount, gpu_);
    default_sms_ = config.single_caller
                       ? total_sms_
                       : cuda::get_shared_sms(gpu_, count_ranks_on_gpu(devices, devices[group_impl.rank()]));
    CudaBackend::set_sms(config.sms);
    bulk_buffer_bytes_ = get_stage_bytes(gpu_);
    cuda::check(prepare_kernels(bulk_buffer_bytes_), "loading the kernels");

    KernelContext contents{context_, {grid_barrier.in(base), layout.max_partitions}};
    contents.context.peers.bases = layout.bases.in(base);
    heap_->copy(layout.bases.in(base), heap_->bases(), layout.bases.bytes());
    const moe::RoundCounters counters;
    heap_->copy(kernel_context.in(base), &contents, sizeof(contents));
    heap_->copy(context_.round_counters.in(base), &counters, sizeof(counters));
    heap_->copy(table.in(base), config.placement_table.data(), table.bytes());
    order_ = std::make_shared<cuda::StreamOrder>();
    // A GPU has no pages to release, so the `discard` callback only keeps the heap alive.
    if (config.params.uses_pool) {
      batch_pool_ = std::make_shared<Pool>(
          Pool::Memory{base, {pool.offset_bytes, pool.count}, false, [heap = heap_](Extent) {}});
    }
    if (!config.single_caller || group_impl.rank() == 0) {
      auto monitor = std::make_shared<FailureMonitor>(heap_->resources(), context_, config.exit_on_error);
      monitor_ = monitor.get();
      heap_->resources().failure_monitor = std::move(monitor);
    }
  });
}

void CudaBackend::fill(const Array& array, uint8_t byte, Stream stream) {
  const cuda::DeviceGuard device_guard(gpu_);
  cuda::check(cudaMemsetAsync(array.data(), byte, array.bytes(), stream), "cudaMemsetAsync");
}

Lease CudaBackend::lease_from_pool(int64_t bytes, int64_t /*written_bytes*/, Stream stream) {
  const cuda::DeviceGuard device_guard(gpu_);
  return cuda::Capture::allocate(stream, batch_pool_.get(), bytes, [&] {
    return std::make_shared<PoolBlock>(gpu_, batch_pool_->lease(bytes), bytes, stream, order_);
  });
}

Lease CudaBackend::adopt_lease(Lease lease, Stream stream) {
  const cuda::DeviceGuard device_guard(gpu_);
  return cuda::MemoryBlock::share(std::make_shared<PoolBlock>(gpu_, std::move(lease), 0, stream, order_));
}

void CudaBackend::resume(Stream stream) {
  if (!is_shut_down()) {
    const cuda::DeviceGuard device_guard(gpu_);
    order_->order_stream(stream);
    moe::Halt* halted = &context_.round_counters.in(heap_->base())->halted;
    cuda::check(cudaMemsetAsync(halted, 0, sizeof(*halted), stream), "cudaMemsetAsync");
  }
  if (monitor_ != nullptr) monitor_->mark_thrown();
}

std::unique_ptr<Backend> make_cuda_backend(GroupImpl& group_impl, const ExchangeConfig& config) {
  const std::vector<cuda::DeviceInfo> devices =
      cuda::gather_device_info(group_impl, kCreateExchange, config.device.index);
  return cuda::make_mapped_or_queued(group_impl, kCreateExchange, [&](GroupImpl& selected_group) {
    return std::make_unique<CudaBackend>(selected_group, config, devices);
  });
}

}  // namespace tokenferry::internal
