// The host's interface for launching the exchange kernels.
#pragma once

#include <cuda_runtime.h>

#include "backend/cuda/kernels/grid.hpp"
#include "moe/ops/abort.hpp"
#include "moe/ops/combine.hpp"
#include "moe/ops/combine_backward.hpp"
#include "moe/ops/dispatch.hpp"
#include "moe/ops/redispatch.hpp"

namespace tokenferry::internal {

// One rank's kernel parameters, in device memory.
struct KernelContext {
  moe::Context context;
  cuda::ExecutorSetup executor;
};

// The parameters of a launch that runs `phases` for several ranks, each on its own blocks.
template <class Call>
struct Launch {
  static constexpr int kMaxLaunchRanks = 8;  // all must fit into the 4 KB of a kernel's parameters

  moe::PhaseRange phases;
  int32_t bulk_buffer_bytes;  // size of each bulk copy buffer; 0 disables bulk copies
  int64_t tables_bytes;       // bytes to prefetch: the KernelContext and the small tables after it
  cuda::LaunchState* state;
  cuda::LaunchIds launch_ids;
  uint64_t graph_generation;
  const KernelContext* kernel_contexts[kMaxLaunchRanks];
  Call calls[kMaxLaunchRanks];
};

// Loads the kernels on the current GPU, and lets them use buffers of `bulk_buffer_bytes`.
cudaError_t prepare_kernels(int32_t bulk_buffer_bytes);

// Instantiated for each operation of RankCall. `blocks.y` is the number of ranks.
template <class Call>
cudaError_t launch_phases(const Launch<Call>& launch, dim3 blocks, cudaStream_t stream);

cudaError_t launch_layout(const moe::LayoutCall& call, const cuda::ExecutorSetup& setup, int blocks,
                          cudaStream_t stream);

cudaError_t launch_dequantize(const Dequantization& job, int blocks, cudaStream_t stream);

}  // namespace tokenferry::internal
