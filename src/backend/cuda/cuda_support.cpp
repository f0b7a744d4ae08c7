// GPU validation, heap creation and the CUDA LocalExecutor.
#include "backend/cuda/cuda_support.hpp"

#include <algorithm>
#include <format>

#include "backend/cuda/default_allocator.hpp"
#include "backend/cuda/device_heap.hpp"
#include "backend/cuda/kernels/exchange_kernels.hpp"
#include "backend/local_executor.hpp"
#include "base/limits.hpp"

namespace tokenferry::internal {
namespace {

class CudaLocalExecutor final : public LocalExecutor {
 public:
  CudaLocalExecutor(int gpu, Stream stream) : device_guard_(gpu), gpu_(gpu), stream_(stream) {
    cuda::check_stream(stream);
  }

  bool is_capturing() const override { return cuda::is_capturing(stream_); }
  int32_t get_max_partitions(int32_t bins) const override { return cuda::get_max_partitions(bins); }

  Allocator& get_default_allocator() override { return cuda::get_default_allocator(gpu_); }

  void copy(void* to, const void* from, int64_t bytes) override { cuda::copy_sync(to, from, bytes, stream_); }

  void run(const moe::LayoutCall& call, std::byte* barrier) override {
    static_assert(sizeof(cuda::GridBarrier) <= kBarrierBytes);
    if (call.routing.tokens > 0) cuda::check_on_gpu("topk_ids", call.routing.ids, gpu_);
    const int64_t iterations = int64_t{call.routing.tokens} * (call.routing.topk + call.placement.ranks);
    // All blocks must be co-resident, so it leaves multiprocessors free, as a round does.
    const int64_t blocks = std::clamp<int64_t>(iterations / 2048, 1, cuda::get_shared_sms(gpu_, 1));
    if (blocks > 1)
      cuda::check(cudaMemsetAsync(barrier, 0, sizeof(cuda::GridBarrier), stream_), "cudaMemsetAsync");
    const cuda::ExecutorSetup setup{reinterpret_cast<cuda::GridBarrier*>(barrier),
                                    get_max_partitions(call.placement.get_bin_count())};
    cuda::check(launch_layout(call, setup, static_cast<int>(blocks), stream_), "launching the layout");
  }

  void run(const Dequantization& job) override {
    cuda::check_on_gpu("rows", job.stored, gpu_);
    cuda::check_on_gpu("scales", job.scales, gpu_);
    cuda::check_on_gpu("out", job.out, gpu_);
    const auto blocks = std::clamp<int64_t>(job.rows * job.hidden / (32 << 10), 1,
                                            cuda::get_attribute(cudaDevAttrMultiProcessorCount, gpu_));
    cuda::check(launch_dequantize(job, static_cast<int>(blocks), stream_), "launching dequantize");
  }

 private:
  cuda::DeviceGuard device_guard_;
  int gpu_;
  Stream stream_;
};

// The proxy copies to and from a Heap with CUDA calls. Lazily loading a kernel blocks those calls until the
// running kernels end, and one of them may be waiting for the proxy.
void check_eager_loading() {
  if (!cuda::loads_kernels_lazily()) return;
  throw std::runtime_error(
      "a Heap on a GPU with a queued peer can deadlock under CUDA's lazy module loading: set "
      "CUDA_MODULE_LOADING=EAGER before the process starts");
}

}  // namespace

int resolve_gpu(int index) {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    cudaGetLastError();
    int driver = 0;
    cudaDriverGetVersion(&driver);
    throw std::runtime_error(
        driver == 0
            ? "CUDA cannot be used: no NVIDIA driver is installed"
            : std::format(
                  "CUDA cannot be used: {} (the driver is for CUDA {}, and tokenferry was built with {})",
                  cudaGetErrorString(error), driver / 1000, CUDART_VERSION / 1000));
  }
  if (index == -1) cuda::check(cudaGetDevice(&index), "cudaGetDevice");
  check_range("the GPU's index", index, 0, count - 1);
  if (const int major = cuda::get_attribute(cudaDevAttrComputeCapabilityMajor, index); major < 8) {
    throw std::runtime_error(
        std::format("GPU {} has compute capability {}, but 8 or more is needed", index, major));
  }
  return index;
}

std::shared_ptr<HeapInterface> make_cuda_heap(GroupImpl& group_impl, std::string_view call, int gpu,
                                              int64_t bytes, const transport::RingConfig& rings) {
  const std::vector<cuda::DeviceInfo> devices = cuda::gather_device_info(group_impl, call, gpu);
  return cuda::make_mapped_or_queued(group_impl, call, [&](GroupImpl& selected_group) {
    if (selected_group.any_queued()) selected_group.agree(call, check_eager_loading);
    return make_fork_safe<cuda::DeviceHeap>(
        selected_group, call, gpu, devices,
        cuda::DeviceHeap::Sizes{
            .bytes = bytes, .zeroed_bytes = bytes, .rings = rings, .needs_peer_atomics = true});
  });
}

std::unique_ptr<LocalExecutor> make_cuda_local_executor(int gpu, Stream stream) {
  return std::make_unique<CudaLocalExecutor>(gpu, stream);
}

}  // namespace tokenferry::internal
