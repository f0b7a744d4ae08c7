// The CUDA backend of an exchange. cuda_backend.cpp sets it up, and round_launch.cpp launches its rounds.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "backend/backend.hpp"
#include "backend/cuda/default_allocator.hpp"
#include "backend/cuda/device_heap.hpp"
#include "backend/cuda/failure_monitor.hpp"
#include "backend/cuda/host_stepper.hpp"
#include "backend/cuda/kernels/exchange_kernels.hpp"
#include "backend/cuda/stream_order.hpp"
#include "exchange/config.hpp"
#include "fault/peer_error.hpp"

namespace tokenferry::internal {

class CudaBackend final : public Backend {
 public:
  // Collective. Throws cuda::UnmappablePeers.
  CudaBackend(GroupImpl& group_impl, const ExchangeConfig& config,
              const std::vector<cuda::DeviceInfo>& devices);

  HeapInterface& heap() const override { return *heap_; }
  int64_t get_max_staged_bytes() const override { return 64 << 10; }
  Allocator& get_default_allocator() override { return cuda::get_default_allocator(gpu_); }
  Lease lease_from_pool(int64_t bytes, int64_t written_bytes, Stream stream) override;
  void fill(const Array& array, uint8_t byte, Stream stream) override;
  Lease adopt_lease(Lease lease, Stream stream) override;
  bool run(std::span<const RankCall> rank_calls, moe::PhaseRange phases, Stream stream) override;
  void resume(Stream stream) override;

  void mask(int32_t peer) override {
    if (stepper_) stepper_->mask(peer);
    heap_->mask(peer);
  }
  std::vector<WaitCounters> get_wait_counters() const override {
    return stepper_ ? stepper_->get_wait_counters() : Backend::get_wait_counters();
  }

  void check_reachable(std::string_view name, const void* data) const override {
    const cuda::DeviceGuard device_guard(gpu_);
    cuda::check_on_gpu(name, data, gpu_);
  }
  void order_stream(Stream stream) override {
    const cuda::DeviceGuard device_guard(gpu_);
    order_->order_stream(stream);
  }
  void synchronize(Stream stream) override {
    const cuda::DeviceGuard device_guard(gpu_);
    heap_->synchronize(stream, "waiting for the GPU", 0);
  }
  void wait_for_pending_work(Stream stream) override { heap_->resources().wait_for_pending_work(stream); }
  uint64_t get_capture_id(Stream stream) override {
    const cuda::DeviceGuard device_guard(gpu_);
    cuda::check_stream(stream);
    return cuda::get_capture_id(stream);
  }
  void retain_in_graph(const std::shared_ptr<void>& memory, Stream stream) override {
    const cuda::DeviceGuard device_guard(gpu_);
    cuda::Capture::find(stream)->retain(memory);
  }
  void invalidate_graphs() override {
    ++graph_generation_;
    heap_->copy(&launch_state_->graph_generation, &graph_generation_, sizeof(graph_generation_));
  }
  void set_sms(int64_t sms) override {
    has_explicit_sms_ = sms > 0;
    sms_ = has_explicit_sms_ ? static_cast<int>(std::min<int64_t>(sms, total_sms_)) : default_sms_;
  }
  void throw_unreported_failure() override {
    const moe::Report& report = *context_.report;
    if (heap_->kernel_has_failed() && !heap_->resources().failure_thrown)
      heap_->throw_failure(name(report.operation), report.epoch);
  }

 private:
  int get_block_count(const moe::Route* route) const;
  template <class Call>
  void launch(std::span<const RankCall> rank_calls, moe::PhaseRange phases, Stream stream) const;
  template <class Call>
  void launch_all(std::span<const RankCall> rank_calls, moe::PhaseRange phases, Stream stream) const;

  int gpu_;
  int total_sms_ = 0;
  int default_sms_ = 0;
  int sms_ = 0;
  bool has_explicit_sms_ = false;
  int32_t bulk_buffer_bytes_ = 0;
  std::shared_ptr<cuda::DeviceHeap> heap_;
  // Closes the heap once the exchange and all its graphs are destroyed. Pooled rows retain only its memory.
  std::shared_ptr<void> open_heap_;
  std::optional<HostStepper> stepper_;  // set if any ranks are threads that share a GPU
  const KernelContext* kernel_context_ = nullptr;
  cuda::LaunchState* launch_state_ = nullptr;
  uint64_t graph_generation_ = 0;
  int64_t tables_bytes_ = 0;
  std::shared_ptr<cuda::StreamOrder> order_;
  FailureMonitor* monitor_ = nullptr;  // owned by the heap; in a Lockstep only rank 0 has one
};

}  // namespace tokenferry::internal
