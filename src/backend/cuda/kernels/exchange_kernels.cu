// The kernels of an exchange: one per operation, plus layout and dequantize.
#include "backend/cuda/kernels/exchange_kernels.hpp"
#include "backend/cuda/kernels/executor.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/launch_guard.cuh"

namespace tokenferry::internal {
namespace {

int get_shared_bytes(int32_t bulk_buffer_bytes) {
  return bulk_buffer_bytes == 0
             ? 0
             : cuda::kWarps * cuda::kStages * (bulk_buffer_bytes + int32_t{sizeof(uint64_t)});
}

// Copies `original` to shared memory; the copy is complete after a block sync. Words are interleaved across
// warps.
template <class T>
__device__ const T& copy_to_shared(const T& original) {
  constexpr int kWords = sizeof(T) / sizeof(uint32_t);
  static_assert(kWords <= cuda::kThreads && sizeof(T) % sizeof(uint32_t) == 0);
  cuda::Word* words = cuda::get_block_shared_words<T>();
  if (const int word = cuda::lane() * cuda::kWarps + static_cast<int>(threadIdx.x / cuda::kWarpSize);
      word < kWords)
    words[word] = reinterpret_cast<const cuda::Word*>(&original)[word];
  return *reinterpret_cast<const T*>(words);
}

// Releases the launch guard. After a rejected or contended launch the rank's state may no longer match its
// peers', so the exchange is shut down first. Not inlined, so that it occupies no registers during the
// phases.
__device__ __attribute__((noinline)) void finish_launch(const moe::Context& context, Operation operation,
                                                        const cuda::GuardResult& result,
                                                        cuda::LaunchState* state,
                                                        cuda::LaunchIds launch_ids) {
  const Peers& peers = context.peers;
  const bool is_rejected = result.rejection != FailureCause::none;
  if (cuda::Executor::is_leader() && (is_rejected || result.contended) && !peers.is_shut_down()) {
    const FailureCause cause = is_rejected ? result.rejection : FailureCause::concurrent_calls;
    record_failure(peers, peers.rank, {cause, peers.rank});
    peers.publish_abort({cause, peers.rank});
    moe::fail_exchange(context, operation, -1, 0);
  }
  cuda::LaunchGuard(state, launch_ids).exit();
}

constexpr unsigned kGuardThread = cuda::kThreads - 1;  // it has no word to copy

template <class Call>
__global__ void __launch_bounds__(cuda::kThreads, 1) phases(const __grid_constant__ Launch<Call> launch) {
  // These are read throughout the kernel. In their original location, each first read would be a cache miss.
  const KernelContext& kernel_context = copy_to_shared(*launch.kernel_contexts[blockIdx.y]);
  const Call& call = copy_to_shared(launch.calls[blockIdx.y]);
  constexpr int32_t kSectorBytes = 32;
  if (const auto at = static_cast<int32_t>(threadIdx.x) * kSectorBytes; at < launch.tables_bytes)
    cuda::prefetch(reinterpret_cast<const std::byte*>(launch.kernel_contexts[blockIdx.y]) + at);
  auto& guard_result =
      *reinterpret_cast<cuda::GuardResult*>(cuda::get_block_shared_words<cuda::GuardResult>());
  if (threadIdx.x == kGuardThread)
    guard_result = cuda::LaunchGuard(launch.state, launch.launch_ids).enter(launch.graph_generation);
  __syncthreads();

  cuda::Executor executor(kernel_context.executor, launch.bulk_buffer_bytes);
  moe::PhaseRange phases = launch.phases;
  phases.cancelled = guard_result.rejection != FailureCause::none;
  moe::run_phases(executor, kernel_context.context, call, phases);

  __syncthreads();
  if (threadIdx.x == 0)
    finish_launch(kernel_context.context, call.operation(), guard_result, launch.state, launch.launch_ids);
}

__global__ void __launch_bounds__(cuda::kThreads, 1)
    layout(const __grid_constant__ moe::LayoutCall call, const __grid_constant__ cuda::ExecutorSetup setup) {
  cuda::Executor executor(setup, 0);
  call.run(executor);
}

__global__ void __launch_bounds__(cuda::kThreads, 1) dequantize(const __grid_constant__ Dequantization job) {
  cuda::dequantize_rows(job);
}

}  // namespace

cudaError_t prepare_kernels(int32_t bulk_buffer_bytes) {
  cudaError_t error = cudaSuccess;
  const auto prepare = [&](auto kernel) {
    if (error != cudaSuccess) return;
    error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 get_shared_bytes(bulk_buffer_bytes));
  };
  prepare(phases<moe::Dispatch>);
  prepare(phases<moe::Redispatch>);
  prepare(phases<moe::Combine>);
  prepare(phases<moe::CombineBackward>);
  prepare(phases<moe::Notify>);
  prepare(phases<moe::AbortOp>);
  return error;
}

template <class Call>
cudaError_t launch_phases(const Launch<Call>& launch, dim3 blocks, cudaStream_t stream) {
  static_assert(sizeof(launch) <= 4096);
  return cuda::launch(phases<Call>, blocks, cuda::kThreads, get_shared_bytes(launch.bulk_buffer_bytes),
                      stream, launch);
}

template cudaError_t launch_phases(const Launch<moe::Dispatch>&, dim3, cudaStream_t);
template cudaError_t launch_phases(const Launch<moe::Redispatch>&, dim3, cudaStream_t);
template cudaError_t launch_phases(const Launch<moe::Combine>&, dim3, cudaStream_t);
template cudaError_t launch_phases(const Launch<moe::CombineBackward>&, dim3, cudaStream_t);
template cudaError_t launch_phases(const Launch<moe::Notify>&, dim3, cudaStream_t);
template cudaError_t launch_phases(const Launch<moe::AbortOp>&, dim3, cudaStream_t);

cudaError_t launch_layout(const moe::LayoutCall& call, const cuda::ExecutorSetup& setup, int blocks,
                          cudaStream_t stream) {
  return cuda::launch(layout, dim3(blocks), cuda::kThreads, 0, stream, call, setup);
}

cudaError_t launch_dequantize(const Dequantization& job, int blocks, cudaStream_t stream) {
  return cuda::launch(dequantize, dim3(blocks), cuda::kThreads, 0, stream, job);
}

}  // namespace tokenferry::internal
