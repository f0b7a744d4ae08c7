// The device interface of the local calls (layout and dequantize), which belong to no exchange.
#pragma once

#include <memory>

#include "base/quantize.hpp"
#include "moe/layout.hpp"
#include "tokenferry/allocator.hpp"

namespace tokenferry::internal {

class LocalExecutor {
 public:
  static constexpr int64_t kBarrierBytes = 16;

  LocalExecutor() = default;
  LocalExecutor(const LocalExecutor&) = delete;
  LocalExecutor& operator=(const LocalExecutor&) = delete;
  virtual ~LocalExecutor() = default;

  virtual int32_t get_max_partitions(int32_t bins) const = 0;
  virtual bool is_capturing() const { return false; }
  virtual Allocator& get_default_allocator() = 0;
  // Copies in either direction after all earlier work, and waits for the copy.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  // `barrier` is kBarrierBytes of device memory.
  virtual void run(const moe::LayoutCall& call, std::byte* barrier) = 0;
  virtual void run(const Dequantization& job) = 0;
};

// `device` must be resolved. With `workers` of 0, a CPU uses the cores in the caller's affinity mask.
std::unique_ptr<LocalExecutor> make_local_executor(Device device, Stream stream, int64_t workers = 0);

}  // namespace tokenferry::internal
