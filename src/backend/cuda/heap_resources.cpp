// Shutdown, GPU failure detection and deferred release of a DeviceHeap's resources.
#include "backend/cuda/heap_resources.hpp"

#include "backend/cuda/default_allocator.hpp"
#include "backend/cuda/deferred_release.hpp"
#include "backend/cuda/kernels/heap_kernel.hpp"
#include "backend/cuda/watchdog.hpp"
#include "base/periodic_thread.hpp"
#include "base/poll.hpp"

namespace tokenferry::cuda {

std::shared_ptr<HeapResources> HeapResources::create(int gpu) {
  const auto retire = [](HeapResources* resources) {
    const std::shared_ptr<HeapResources> owned(resources);
    if (!owned->host) return;
    owned->launch_abort({FailureCause::closed, owned->peers_.rank});
    release_later([owned] { return owned->try_release(); });
  };
  std::shared_ptr<HeapResources> resources(new HeapResources, retire);
  resources->gpu = gpu;
  return resources;
}

void HeapResources::start(const DevicePeers& device_peers) {
  peers_ = device_peers;
  if (peers_.size == 1) return;
  watchdog_ = start_watchdog(host->peers(), peers_.watchdog_flags);
  device_monitor_ = start_periodic_thread(kProbeIntervalNs, [this] { poll_device(); });
}

void HeapResources::record_work(cudaStream_t work_stream) {
  const std::lock_guard lock(mutex_);
  check(cudaEventRecord(work_event.get(), work_stream), "cudaEventRecord");
}

void HeapResources::record_graph(const uint64_t* round_counter) { round_counter_ = round_counter; }

void HeapResources::wait_for_pending_work(std::optional<cudaStream_t> replay_stream) const {
  constexpr int64_t kTimeoutNs = 1'000'000'000;
  const DeviceGuard device_guard(gpu);
  const bool awaits_replays = replay_stream && has_graphs() && !is_capturing(*replay_stream);
  const auto is_busy = [&] {
    return cudaEventQuery(work_event.get()) == cudaErrorNotReady ||
           (awaits_replays && cudaStreamQuery(*replay_stream) == cudaErrorNotReady);
  };
  poll_until({.timeout_ns = kTimeoutNs}, [&](int64_t) { return !is_busy(); });
}

void HeapResources::publish_abort(AbortStatus abort_status) {
  if (attachment.endpoint) attachment.endpoint->finish_queue(host_queue);
  if (Peers::is_close(abort_status, peers_.rank) && has_graphs()) {
    close_deferred_ = true;
  } else {
    launch_abort(abort_status);
  }
}

void HeapResources::launch_abort(AbortStatus abort_status) {
  const std::lock_guard lock(mutex_);
  if (peers_.bases == nullptr || std::exchange(abort_published_, true)) return;
  const DeviceGuard device_guard(gpu);
  cudaStreamWaitEvent(stream.get(), work_event.get(), 0);
  if (launch_heap_command(peers_, {.kind = HeapCommand::Kind::publish_abort, .abort_status = abort_status},
                          stream.get()) != cudaSuccess) {
    cudaGetLastError();
    host->peers().publish_abort({FailureCause::device_failed, peers_.rank});
  }
}

void HeapResources::report_device_failure() const {
  const AbortStatus abort_status{FailureCause::device_failed, peers_.rank};
  record_failure(host->peers(), peers_.rank, abort_status);
  tokenferry::publish_abort<HostWaitPolicy>(host->peers(), abort_status);
}

// Calls CUDA only while a peer is stalled, possibly on a kernel that will never run on this GPU.
void HeapResources::poll_device() {
  constexpr int64_t kIdleTimeoutNs = 400'000'000;
  const int64_t now_ns = get_steady_ns();
  const int64_t idle_since_ns = std::exchange(idle_since_ns_, now_ns);
  if (!host->peers().host->failure_detector->is_any_peer_stalled()) return;
  const DeviceGuard device_guard(gpu);
  // The error of a kernel that has faulted is sticky: every later call in its context returns it.
  if (const cudaError_t state = cudaStreamQuery(stream.get());
      state != cudaSuccess && state != cudaErrorNotReady)
    return report_device_failure();
  if (!close_deferred_) return;
  const uint64_t activity = read_activity();
  if (std::exchange(activity_, activity) != activity || idle_since_ns == 0) return;
  idle_since_ns_ = idle_since_ns;
  if (now_ns - idle_since_ns < kIdleTimeoutNs) return;
  close_deferred_ = false;
  launch_abort({FailureCause::closed, peers_.rank});
}

// Returns a value that changes whenever this rank's kernels start a round or wait in one.
uint64_t HeapResources::read_activity() const {
  uint64_t activity = 0;
  try {
    copy_sync(&activity, round_counter_, sizeof(activity), make_stream().get());
  } catch (const std::runtime_error&) {
    report_device_failure();
  }
  for (int peer = 0; peer < peers_.size; ++peer)
    activity += std::atomic_ref(peers_.watchdog_flags.peers[peer].stall.waited_ns).load();
  return activity;
}

// Freeing memory that another process has mapped is undefined in CUDA, so this waits for the peers to unmap
// it.
bool HeapResources::try_release() {
  const DeviceGuard device_guard(gpu);
  const Peers& host_peers = host->peers();
  if (!drained_) {
    const cudaError_t state = stream ? cudaStreamQuery(stream.get()) : cudaSuccess;
    if (state == cudaErrorNotReady) return false;
    if (state != cudaSuccess && peers_.bases != nullptr) report_device_failure();  // the close never ran
    failure_monitor.reset();
    watchdog_ = {};
    device_monitor_ = {};
    attachment = {};
    mapping.unmap();
    for (int peer = 0; peer < host_peers.size; ++peer) {
      if (host_peers.mapped(peer)) host_peers.store_signal(unmap_signals[host_peers.rank], 1, peer);
    }
    drained_ = true;
  }
  for (int peer = 0; peer < host_peers.size; ++peer) {
    if (host_peers.mapped(peer) && !Peers::has_reached(*host_peers.local(unmap_signals[peer]), 1) &&
        !HostWaitPolicy(host_peers).dead(peer))
      return false;
  }
  memory.reset();
  pinned.reset();
  stream.reset();
  work_event.reset();
  trim_default_allocator(gpu);
  return true;
}

}  // namespace tokenferry::cuda
