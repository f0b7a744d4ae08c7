// The resources of a DeviceHeap that kernels and peers may still use after it is destroyed, and their
// shutdown.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "backend/cuda/peer_memory.hpp"

namespace tokenferry::cuda {

class HeapResources {
 public:
  // The deleter passes the object to release_later(), since peers must unmap its memory before it is freed.
  static std::shared_ptr<HeapResources> create(int gpu);

  // Starts the threads that monitor the peers and the GPU. Before that, publish_abort() notifies no kernel.
  void start(const DevicePeers& device_peers);
  const DevicePeers& peers() const { return peers_; }

  // Records that `work_stream` has work that uses the heap. A close is published only after that work.
  void record_work(cudaStream_t work_stream);
  // Records that a graph uses the heap; its kernels advance `round_counter`. Replays run on streams unknown
  // to the host, so a close is published only once a peer is stalled and the counter has stopped. Pass null
  // when the last graph is destroyed.
  void record_graph(const uint64_t* round_counter);
  bool has_graphs() const { return round_counter_ != nullptr; }
  // Waits up to one second for the recorded work and, if there are graphs, for `replay_stream`.
  void wait_for_pending_work(std::optional<cudaStream_t> replay_stream) const;

  // Notifies the peers' kernels after the recorded work. Never blocks or throws.
  void publish_abort(AbortStatus abort_status);
  // Notifies the peers' hosts, for a GPU that may be unable to run another kernel.
  void report_device_failure() const;

  int gpu = 0;
  std::shared_ptr<internal::HostHeap> host;
  Symmetric<Signal> unmap_signals;  // [size] in the host heap: the peer no longer uses this rank's memory
  Memory memory{nullptr, cudaFree};
  Memory pinned{nullptr, cudaFreeHost};
  PeerMemory mapping;
  internal::Attachment attachment;
  int32_t host_queue = 0;
  OwnedStream stream{nullptr, cudaStreamDestroy};
  OwnedEvent work_event{nullptr, cudaEventDestroy};
  std::atomic<bool> failure_thrown = false;  // a call has thrown the reason for the shutdown
  std::shared_ptr<void>
      failure_monitor;  // monitors the kernels' results; destroyed after the last kernel has ended

 private:
  void launch_abort(AbortStatus abort_status);
  void poll_device();
  uint64_t read_activity() const;
  bool try_release();

  DevicePeers peers_{};  // without bases until start()
  std::mutex mutex_;
  std::atomic<const uint64_t*> round_counter_ = nullptr;
  std::atomic<bool> close_deferred_ = false;
  bool abort_published_ = false;
  bool drained_ = false;  // this rank has no pending work
  uint64_t activity_ = 0;
  int64_t idle_since_ns_ = 0;
  std::jthread watchdog_;
  std::jthread device_monitor_;  // separate from the watchdog, which a blocked CUDA call must not stall
};

}  // namespace tokenferry::cuda
