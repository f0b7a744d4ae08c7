// The CPU LocalExecutor, and the choice of one by device.
#include "backend/local_executor.hpp"

#include <algorithm>

#include "backend/allocation.hpp"
#include "backend/cpu/executor.hpp"
#include "backend/cpu/float_mode.hpp"
#include "backend/cuda/cuda_support.hpp"

namespace tokenferry::internal {
namespace {

class CpuLocalExecutor final : public LocalExecutor {
 public:
  explicit CpuLocalExecutor(int64_t workers)
      : executor_({.workers = cpu::resolve_worker_count(workers, cpu::get_usable_core_count()),
                   .kernels = &cpu::get_row_kernels({})}) {}

  int32_t get_max_partitions(int32_t) const override { return executor_.get_max_partitions(); }
  Allocator& get_default_allocator() override { return allocator_; }
  void copy(void* to, const void* from, int64_t bytes) override {
    std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
  }
  void run(const moe::LayoutCall& call, std::byte*) override { call.run(executor_); }
  void run(const Dequantization& job) override {
    const cpu::DefaultFloatMode float_mode;
    executor_.dequantize(job);
  }

 private:
  cpu::Executor executor_;
  HostAllocator allocator_;
};

}  // namespace

std::unique_ptr<LocalExecutor> make_local_executor(Device device, Stream stream, int64_t workers) {
  return device.is_cuda() ? make_cuda_local_executor(device.index, stream)
                          : std::make_unique<CpuLocalExecutor>(workers);
}

}  // namespace tokenferry::internal
