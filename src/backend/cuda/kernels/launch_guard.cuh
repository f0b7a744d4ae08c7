// Detects concurrent kernels of one exchange. The host orders eager launches but never sees a graph replay,
// so each kernel checks that it runs alone and does not interleave with another graph.
#pragma once

#include "backend/cuda/kernels/grid.hpp"
#include "backend/cuda/kernels/hardware.cuh"
#include "tokenferry/kernel/device.cuh"

namespace tokenferry::cuda {

struct GuardResult {
  // Why the kernel must not run, or none. It is the same in all blocks.
  FailureCause rejection;
  // This block had to wait for another kernel. That is harmless locally, but peers may have run the two in
  // the opposite order.
  bool contended;
};

// One thread of each block calls enter() before the block touches the exchange's memory, and exit() after.
class LaunchGuard {
 public:
  __device__ LaunchGuard(LaunchState* state, LaunchIds launch_ids)
      : state_(*in_global_memory(state)), ids_(launch_ids) {}

  // `graph_generation` is that of the capture, or kNotCaptured.
  __device__ GuardResult enter(uint64_t graph_generation) const {
    constexpr auto kRelaxed = memory::memory_order_relaxed;
    const GridAtomicRef<uint64_t> running(state_.running);
    const GridAtomicRef<uint64_t> latest(state_.latest_id);
    // Loaded before the fetch_add, so that the three accesses overlap.
    uint64_t previous = latest.load(kRelaxed);
    const bool invalid = graph_generation < GridAtomicRef<uint64_t>(state_.graph_generation).load(kRelaxed);
    bool contended = false;
    // Pairs with the release in exit().
    while (!is_only_own(running.fetch_add(ids_.own, memory::memory_order_acquire))) {
      contended = true;
      running.fetch_sub(ids_.own, kRelaxed);
      do {
        __nanosleep(256 + 32 * blockIdx.x);
      } while (!is_only_own(running.load(kRelaxed)));
    }
    if (contended) previous = latest.load(kRelaxed);
    if (invalid) return {FailureCause::invalid_graph, contended};
    if (ids_.previous != 0 && previous != ids_.previous && previous != ids_.own)
      return {FailureCause::concurrent_calls, contended};
    if (blockIdx.x == 0 && blockIdx.y == 0) latest.store(ids_.own, kRelaxed);
    return {FailureCause::none, contended};
  }

  __device__ void exit() const {
    GridAtomicRef<uint64_t>(state_.running).fetch_sub(ids_.own, memory::memory_order_release);
  }

 private:
  __device__ bool is_only_own(uint64_t running) const {
    return running == (running & LaunchIds::kCountMask) * ids_.own;
  }

  LaunchState& state_;
  LaunchIds ids_;
};

}  // namespace tokenferry::cuda
