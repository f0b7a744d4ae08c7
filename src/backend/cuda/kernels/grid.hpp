// Launch dimensions, and the state shared by the blocks of one rank.
#pragma once

#include <cstdint>

namespace tokenferry::cuda {

// One block per multiprocessor. 16 warps leave each thread 128 registers.
inline constexpr int kWarpSize = 32;
inline constexpr int kWarps = 16;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kStages = 2;  // buffers in shared memory for each warp's bulk copies

using Word [[gnu::may_alias]] = uint32_t;

// In device memory; zero-initialised.
struct GridBarrier {
  uint32_t arrivals;
  uint32_t broadcast_words[2];
};

// Unique ids of an exchange's kernel launches, for LaunchGuard.
struct LaunchIds {
  static constexpr uint64_t kCountMask = 0xffff;

  uint64_t own;
  uint64_t previous;  // of the kernel that must have run last; 0 for any

  // The low bits of a sum of ids give the number of summands.
  static uint64_t make_id(uint64_t random_bits) { return (random_bits & ~kCountMask) | 1; }
};

inline constexpr uint64_t kNotCaptured = UINT64_MAX;

// In device memory; zero-initialised.
struct LaunchState {
  uint64_t running;  // the sum of the ids of all running blocks
  uint64_t latest_id;
  uint64_t graph_generation;  // graphs captured in an earlier generation are invalid
};

struct ExecutorSetup {
  GridBarrier* grid_barrier;
  int32_t max_partitions;
};

// The layout's histograms take partitions * bins words.
inline int32_t get_max_partitions(int32_t bins) {
  const int32_t limit = (1 << 21) / bins;
  return limit > 256 ? 256 : limit;
}

}  // namespace tokenferry::cuda
