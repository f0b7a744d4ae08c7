// Runs rounds for ranks that are threads on one GPU. Their kernels may not run concurrently, so the hosts
// wait for each other between phases, and no kernel has to wait.
#pragma once

#include <functional>
#include <vector>

#include "backend/cuda/device_heap.hpp"
#include "moe/round.hpp"

namespace tokenferry::internal {

class HostStepper {
 public:
  // `heap` and `context` must outlive the stepper.
  HostStepper(cuda::DeviceHeap& heap, const moe::Context& context);

  // For each step of `phases`: waits for the peers' hosts, calls `launch(step)`, and synchronises `stream`.
  // The heap's GPU must be current. `waits_for_headers` is the operation's kWaitsForHeaders.
  void run(Operation operation, bool waits_for_headers, moe::PhaseRange phases, cudaStream_t stream,
           const std::function<void(moe::PhaseRange)>& launch);

  // Excludes `peer` from the host's waits.
  void mask(int32_t peer) { tokenferry::mask<HostWaitPolicy>(host_peers_, peer); }
  std::vector<WaitCounters> get_wait_counters() const {
    return heap_.host_heap().read(host_peers_.wait_counters);
  }

 private:
  void copy_masks_to_device();
  void copy_masks_from_device();

  cuda::DeviceHeap& heap_;
  const moe::Context& context_;
  HostPeers host_peers_;
  int64_t round_count_ = 0;
  std::vector<int64_t> async_rounds_;      // [max_in_flight] the round in each async slot
  std::vector<bool> is_masked_on_device_;  // [ranks]
};

}  // namespace tokenferry::internal
