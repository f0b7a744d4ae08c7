// The CUDA executor (see moe/executor.hpp). Every thread of a rank's blocks runs the phase, and executes its
// part of each loop. A rank's blocks are those with one blockIdx.y, and must be co-resident.
#pragma once

#include "backend/cuda/kernels/quantize.cuh"
#include "backend/cuda/kernels/reduce.cuh"
#include "backend/cuda/kernels/scatter.cuh"
#include "backend/cuda/kernels/scatter_scaled.cuh"
#include "moe/executor.hpp"

namespace tokenferry::cuda {

class Executor {
 public:
  using Subgroup = tokenferry::cuda::Subgroup;
  using WaitPolicy = DeviceWaitPolicy;
  static constexpr bool kOnHost = false;

  __device__ Executor(const ExecutorSetup& setup, int32_t bulk_buffer_bytes)
      : setup_(setup), stages_(bulk_buffer_bytes) {}

  // A warp processes 32 histogram entries per memory round trip, and more than one partition costs two syncs.
  __device__ int32_t get_partition_count(int64_t iterations) const {
    constexpr int64_t kIterationsPerPartition = int64_t{2} * kWarpSize;
    const int32_t max_count =
        setup_.max_partitions < blocks_ * kWarps ? setup_.max_partitions : blocks_ * kWarps;
    if (iterations < 3 * kIterationsPerPartition) return 1;
    return iterations / kIterationsPerPartition < max_count
               ? static_cast<int32_t>(iterations / kIterationsPerPartition)
               : max_count;
  }

  template <class Body>
  __device__ void for_each(int64_t count, Body body) {
    const WarpGroup warps = assign_warps(divide_up(count, kWarpSize));
#pragma unroll 1
    for (int64_t i = warps.index * kWarpSize + lane(); i < count; i += int64_t{warps.count} * kWarpSize)
      body(i);
  }
  template <class Body>
  __device__ void for_each_2d(int64_t rows, int32_t width, Body body) {
    for_each(rows * width, [&](int64_t index) { body(index / width, static_cast<int32_t>(index % width)); });
  }
  template <class Body>
  __device__ void for_each_subgroup(int64_t count, int64_t, Body body) {
    const WarpGroup warps = assign_warps(count);
#pragma unroll 1
    for (int64_t i = warps.index; i < count; i += warps.count) body(Subgroup(), i);
  }

  // Each thread scans one column, with several loads in flight.
  template <class From, class To>
  __device__ void scan_rows(int32_t rows, int32_t width, From from, To to) {
    constexpr int kInFlight = 8;
    for_each(width, [&](int64_t column) {
      int32_t sum = 0;
#pragma unroll 1
      for (int32_t first = 0; first < rows; first += kInFlight) {
        int32_t counts[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) counts[i] = first + i < rows ? from(first + i)[column] : 0;
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (first + i < rows) to(first + i)[column] = sum += counts[i];
        }
      }
    });
  }

  // Each warp evaluates all predicates redundantly.
  template <class Predicate>
  __device__ static bool any(int32_t count, Predicate predicate) {
    bool found = false;
#pragma unroll 1
    for (int32_t i = lane(); i < count; i += kWarpSize) found |= predicate(i);
    return __ballot_sync(kAllLanes, found) != 0;
  }

  template <class From, class To>
  __device__ void scatter(const RowJob& job, From from, To to) {
    scatter_rows(assign_warps(0), job, stages_, from, to);
  }
  template <class From, class To>
  __device__ void quantize(const RowJob& job, Quantization quantization, float* scales, From from, To to) {
    quantize_rows(assign_warps(0), job, quantization, scales, from, to);
  }
  template <class To, class GetTerm>
  __device__ void reduce(const RowJob& job, To to, GetTerm term) {
    reduce_rows(assign_warps(0), job, to, term);
  }
  template <class From, class GetTarget>
  __device__ void scatter_scaled(const RowJob& job, From from, GetTarget get_target) {
    scatter_scaled_rows(assign_warps(0), job, from, get_target);
  }

  __device__ static bool is_leader() { return blockIdx.x == 0 && threadIdx.x == 0; }

  // The blocks' increments sum to exactly 2^31, so the top bit flips when the last block arrives and the word
  // needs no reset.
  __device__ void sync() {
    next_warp_ = kFirstWarp;
    __syncthreads();
    if (blocks_ == 1) return;
    if (threadIdx.x == 0) {
      const GridAtomicRef<uint32_t> arrivals(*in_global_memory(&setup_.grid_barrier->arrivals));
      // The release pairs with the acquire of every other block; the block barriers extend both to all
      // threads.
      const uint32_t before =
          arrivals.fetch_add(blockIdx.x == 0 ? kPhaseBit - (gridDim.x - 1) : 1, memory::memory_order_release);
      while (((arrivals.load(memory::memory_order_acquire) ^ before) & kPhaseBit) == 0) spin_once();
    }
    __syncthreads();
  }

  // Alternates between two words, since the leader may reach the next broadcast while others still read this
  // one.
  template <class Compute>
  __device__ bool broadcast_result(Compute compute) {
    const bool result = is_leader() && compute();
    if (blocks_ == 1) {
      next_warp_ = kFirstWarp;
      return __syncthreads_or(result ? 1 : 0) != 0;
    }
    uint32_t& result_word = in_global_memory(setup_.grid_barrier)->broadcast_words[broadcast_count_++ % 2];
    if (is_leader()) result_word = result ? 1 : 0;
    sync();
    return result_word != 0;
  }

  // The lanes of the leader's warp poll in parallel.
  template <class HasArrived, class CanSkipCheck>
  __device__ static bool poll_arrivals(int32_t count, HasArrived has_arrived, CanSkipCheck can_skip_check) {
    constexpr int kPolls = 64;
    if (blockIdx.x != 0 || threadIdx.x >= kWarpSize) return false;
    const bool needs_slow_path = any(count, [&](int32_t i) {
#pragma unroll 1
      for (int poll = 0; poll < kPolls; ++poll, spin_once()) {
        if (has_arrived(i)) return !can_skip_check(i);
      }
      return true;
    });
    __syncwarp();  // orders the lanes' acquires before the leader's later reads
    return !needs_slow_path;
  }

  // A single block syncs in a few cycles and keeps its L1 cache, whereas a grid barrier takes a microsecond.
  template <class Body>
  __device__ bool run_in_block(int64_t iterations, Body body) {
    const int32_t all_blocks = blocks_;
    if (iterations <= kMaxSingleBlockIterations) blocks_ = 1;
    if (blocks_ != all_blocks) next_warp_ = kFirstWarp;
    const bool result = static_cast<int32_t>(blockIdx.x) < blocks_ && body();
    if (blocks_ == all_blocks) return result;
    blocks_ = all_blocks;
    return broadcast_result([=] { return result; });
  }
  // Waits until the other blocks have arrived at the barrier that ends run_in_block().
  __device__ void wait_for_blocks() const {
    if (blocks_ == static_cast<int32_t>(gridDim.x)) return;
    const GridAtomicRef<uint32_t> arrivals(*in_global_memory(&setup_.grid_barrier->arrivals));
    while ((arrivals.load(memory::memory_order_acquire) & ~kPhaseBit) != gridDim.x - 1) spin_once();
  }

 private:
  static constexpr uint32_t kPhaseBit = 1U << 31;
  static constexpr int32_t kFirstWarp = 1;  // warp 0 has the leader's work
  static constexpr int64_t kMaxSingleBlockIterations = 6144;

  // Each loop starts after the `used` warps of the previous loop, so small loops between two syncs run
  // concurrently.
  __device__ WarpGroup assign_warps(int64_t used) {
    WarpGroup warps = WarpGroup::from_blocks(blocks_);
    warps.index += warps.index < next_warp_ ? warps.count - next_warp_ : -next_warp_;
    if (used < warps.count) next_warp_ += static_cast<int32_t>(used);
    if (next_warp_ >= warps.count) next_warp_ -= warps.count;
    return warps;
  }

  const ExecutorSetup& setup_;
  int32_t blocks_ = static_cast<int32_t>(gridDim.x);  // 1 while run_in_block() uses a single block
  int32_t next_warp_ = kFirstWarp;
  StageBuffers stages_;
  uint32_t broadcast_count_ = 0;
};
static_assert(moe::Executor<Executor>);

}  // namespace tokenferry::cuda
