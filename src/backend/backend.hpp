// The device-specific host side of an exchange: memory management and launching rounds.
#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <variant>

#include "heap/heap_interface.hpp"
#include "memory/pool.hpp"
#include "moe/ops/abort.hpp"
#include "moe/ops/combine.hpp"
#include "moe/ops/combine_backward.hpp"
#include "moe/ops/dispatch.hpp"
#include "moe/ops/redispatch.hpp"
#include "tokenferry/allocator.hpp"
#include "tokenferry/statistics.hpp"

namespace tokenferry::internal {

class Backend;

// One rank's operation in a round.
struct RankCall {
  Backend* backend;
  std::variant<moe::Dispatch, moe::Redispatch, moe::Combine, moe::CombineBackward, moe::Notify, moe::AbortOp>
      call;
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // Of the memory that the context points to, the host may read only `report`, `peers.failure_causes`,
  // `rank_errors` and `outputs`.
  const moe::Context& context() const { return context_; }
  // The heap tracks whether the exchange is open, and converts failed waits to exceptions.
  virtual HeapInterface& heap() const = 0;
  // Valid only if ExchangeParams::uses_pool.
  Pool& batch_pool() const { return *batch_pool_; }

  // Whether a cgroup limits the memory. Routes are then in host memory.
  virtual bool is_memory_limited() const { return false; }

  // Up to this many token bytes, staging is faster: it costs a second copy but saves a signal.
  virtual int64_t get_max_staged_bytes() const = 0;
  // Up to this many bytes, the experts' output is still in the caches of the cores that wrote it.
  virtual int64_t get_max_cached_bytes() const { return 0; }

  virtual Allocator& get_default_allocator() = 0;
  // Leases memory from batch_pool() for rows that are written and used on `stream`.
  // `written_bytes` is as for Pool::lease.
  virtual Lease lease_from_pool(int64_t bytes, int64_t written_bytes, Stream stream) = 0;
  // Returns the bytes of such a lease from `offset` on. If possible, they no longer keep the others alive.
  virtual Lease split_lease(const Lease& lease, int64_t offset) { return {lease, lease.get() + offset}; }
  // Ties an existing lease of batch_pool() to the stream in the same way.
  virtual Lease adopt_lease(Lease lease, Stream) { return lease; }

  virtual void fill(const Array& array, uint8_t byte, Stream stream) = 0;
  // Throws OutOfMemory unless the cgroup can hold the rows that `rank_call` stages in the next round.
  virtual void check_staging_memory(const RankCall& /*rank_call*/, bool /*is_async*/) const {}

  // Runs or enqueues `phases` for each of `rank_calls`, which must hold the same operation. Returns true if
  // they have finished.
  virtual bool run(std::span<const RankCall> rank_calls, moe::PhaseRange phases, Stream stream) = 0;
  // Re-enables rounds after a failed round's error has been raised.
  virtual void resume(Stream stream) = 0;
  // Called when a round is known to have succeeded.
  virtual void reclaim_pages() {}
  // No phase may be running.
  virtual void mask(int32_t peer) = 0;

  // These read the kernels' current counters.
  Statistics get_statistics() const;
  std::vector<int> get_masked_ranks() const;
  virtual std::vector<WaitCounters> get_wait_counters() const {
    return heap().read(context_.peers.wait_counters);
  }
  // Whether this rank has closed the exchange, or a wait has failed.
  bool is_shut_down() const { return heap().peers().is_shut_down(); }

  // The remaining functions matter only for a device that runs asynchronously.

  // Throws std::invalid_argument unless the kernels can read `data`.
  virtual void check_reachable(std::string_view /*name*/, const void* /*data*/) const {}
  // Orders `stream` after the exchange's work on other streams, and after users of memory that was released.
  virtual void order_stream(Stream) {}
  // Waits until the stream's work has finished.
  virtual void synchronize(Stream) {}
  // Waits up to one second for the enqueued rounds, and for graph replays on the stream. Never throws.
  virtual void wait_for_pending_work(Stream) {}
  // The id of the stream's graph capture; 0 if it is not capturing.
  virtual uint64_t get_capture_id(Stream) { return 0; }
  bool is_capturing(Stream stream) { return get_capture_id(stream) != 0; }
  // Keeps `memory` alive until all graphs from the stream's current capture are destroyed.
  virtual void retain_in_graph(const std::shared_ptr<void>& /*memory*/, Stream) {}
  virtual void invalidate_graphs() {}
  virtual void set_sms(int64_t /*sms*/) {}
  // Throws the failure for which a kernel shut down the heap, unless a call has already thrown it.
  virtual void throw_unreported_failure() {}

 protected:
  moe::Context context_{};
  std::shared_ptr<Pool> batch_pool_;
};

}  // namespace tokenferry::internal
