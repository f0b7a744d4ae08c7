// The host-side barrier between the phases of ranks that are threads on one GPU.
#include "backend/cuda/host_stepper.hpp"

#include <algorithm>
#include <array>

#include "fault/peer_error.hpp"

namespace tokenferry::internal {

HostStepper::HostStepper(cuda::DeviceHeap& heap, const moe::Context& context)
    : heap_(heap),
      context_(context),
      host_peers_(heap.host_heap().peers()),
      async_rounds_(context.params.max_in_flight),
      is_masked_on_device_(host_peers_.size) {
  host_peers_.masking = context.params.masking;
}

// A rank signals 2n - 1 after the send phase of round n, and 2n after all of its work for its peers in it.
void HostStepper::run(Operation operation, bool waits_for_headers, moe::PhaseRange phases,
                      cudaStream_t stream, const std::function<void(moe::PhaseRange)>& launch) {
  const Symmetric<Signal> signals = heap_.host_signals();
  const int64_t round = phases.first == moe::kSend ? ++round_count_
                        : phases.is_async()        ? async_rounds_[phases.async_slot]
                                                   : round_count_;
  if (phases.is_async()) async_rounds_[phases.async_slot] = round;
  const std::array<int64_t, moe::kPhaseCount> awaited_values{
      std::max<int64_t>(2 * (round - context_.params.max_in_flight) - 1, 0), 2 * round - 1, 0, 2 * round};
  for (moe::PhaseRange step = phases.slice_until_next_wait(phases.first); !step.empty();
       step = phases.slice_until_next_wait(step.last)) {
    if (!wait_for_all<HostWaitPolicy>(host_peers_, operation, round, signals, awaited_values.at(step.first),
                                      [](int32_t) { return true; }))
      heap_.host_heap().throw_failure(name(operation), round);
    copy_masks_to_device();
    launch(step);
    heap_.resources().record_work(stream);
    heap_.synchronize(stream, "waiting for the GPU", 0);
    if (host_peers_.masking) copy_masks_from_device();
    const bool has_ended = !waits_for_headers || context_.report->result != moe::RoundStatus::ok;
    const bool is_done_for_peers = has_ended || phases.is_async() || step.last > moe::kReceive;
    const bool sends_signal = phases.first == moe::kSend || !phases.is_async();
    for (int peer = 0; sends_signal && peer < host_peers_.size; ++peer) {
      if (!host_peers_.masked(peer))
        host_peers_.signal(signals[host_peers_.rank], 2 * round - (is_done_for_peers ? 0 : 1), peer);
    }
    if (has_ended) return;
  }
}

void HostStepper::copy_masks_to_device() {
  for (int peer = 0; peer < host_peers_.size; ++peer) {
    if (!host_peers_.masked(peer) || is_masked_on_device_[peer]) continue;
    heap_.mask(peer);
    is_masked_on_device_[peer] = true;
  }
}

// The kernel may have adopted a mask from a peer's header.
void HostStepper::copy_masks_from_device() {
  const std::vector<Mask> masks = heap_.read(context_.peers.masks);
  for (int peer = 0; peer < std::ssize(masks); ++peer) {
    if (masks[peer] != Mask::none) mask(peer);
  }
}

}  // namespace tokenferry::internal
