// One rank's handle to a symmetric heap in GPU memory.
#pragma once

#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "backend/cuda/heap_resources.hpp"
#include "backend/cuda/kernels/heap_kernel.hpp"
#include "heap/heap_interface.hpp"

namespace tokenferry::cuda {

// A small companion heap in host memory carries the hosts' signals and failure state.
class DeviceHeap final : public internal::HeapInterface {
 public:
  struct Sizes {
    int64_t bytes;
    int64_t zeroed_bytes;
    int64_t pinned_bytes = 0;
    transport::RingConfig rings{};
    // If not 0, queued peers access a pinned host buffer of this size instead of the heap.
    int64_t host_mirror_bytes = 0;
    bool needs_peer_atomics = false;
  };

  // Collective. `devices` is from gather_device_info(). Throws UnmappablePeers.
  DeviceHeap(internal::GroupImpl& group_impl, std::string_view call, int gpu,
             const std::vector<DeviceInfo>& devices, const Sizes& sizes);
  ~DeviceHeap() override;

  std::byte* const* bases() const override;
  const HostPeers& peers() const override { return host_peers_; }
  const DevicePeers* device_peers() const override { return &device_peers_; }
  void check_open() override;
  [[noreturn]] void throw_failure(std::string_view call, uint64_t round) override;
  void close() override { host_heap().close(); }
  // close(), for when no graph can be replayed any more.
  void close_without_graphs() {
    resources_->record_graph(nullptr);
    close();
  }
  void copy(void* to, const void* from, int64_t bytes) override;
  void copy_unordered(void* to, const void* from, int64_t bytes) override;
  void store_signal(Symmetric<Signal> word, uint64_t epoch, int peer) override;
  uint64_t execute_atomic(const Atomic& atomic, void* word) override;
  void wait(Symmetric<Signal> word, uint64_t epoch, int writer) override;
  void barrier(std::string_view call) override;

  std::byte* base() const { return bases()[host_peers_.rank]; }
  std::byte* pinned() const { return pinned_; }
  internal::HostHeap& host_heap() const;
  HeapResources& resources() const { return *resources_; }
  bool kernel_has_failed() const;
  // [size] signals in the host heap, for the owner's use.
  Symmetric<Signal> host_signals() const { return host_signals_; }

  // Masks `peer` for the kernels.
  void mask(int peer) { run_command({.kind = HeapCommand::Kind::mask, .peer = peer}, "mask", 0); }

  // Waits for `stream`. On an interrupt, or a close from another thread, it aborts the kernels' waits and
  // throws.
  void synchronize(cudaStream_t stream, std::string_view call, uint64_t round);

 private:
  void run_command(const HeapCommand& command, std::string_view call, uint64_t round);
  transport::MemoryRegion open_region(const Sizes& sizes);
  void publish_queues(Symmetric<Queue> table);

  std::shared_ptr<HeapResources> resources_;
  HostPeers host_peers_{};
  DevicePeers device_peers_{};
  std::byte* pinned_ = nullptr;
  Symmetric<Signal> host_signals_;
  uint64_t barrier_count_ = 0;
  std::mutex atomic_mutex_;
  uint64_t* atomic_result_ = nullptr;  // pinned: the old value that the latest atomic returned
};

}  // namespace tokenferry::cuda
