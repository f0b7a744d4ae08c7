// The GPU's subgroup, which is a warp (see moe/executor.hpp).
#pragma once

#include "backend/cuda/kernels/grid.hpp"
#include "tokenferry/kernel/device.cuh"

namespace tokenferry::cuda {

inline constexpr uint32_t kAllLanes = 0xffffffff;

__device__ inline int32_t lane() { return static_cast<int32_t>(threadIdx.x % kWarpSize); }

// The pointer that lane `from` holds.
template <class T>
__device__ T* shuffle_pointer(T* pointer, int32_t from) {
  const auto bits = static_cast<unsigned long long>(reinterpret_cast<uintptr_t>(pointer));
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, bits, from));
}

// Removes the lowest lane from the non-empty mask `lanes`, and returns it.
__device__ inline int32_t pop_lowest_lane(uint32_t& lanes) {
  const int32_t lowest = __ffs(static_cast<int>(lanes)) - 1;
  lanes &= lanes - 1;
  return lowest;
}

class Subgroup {
 public:
  template <class Body>
  __device__ void for_each_2d(int64_t first_row, int64_t last_row, int32_t width, Body body) {
    const int64_t iterations = (last_row - first_row) * width;
    for (int64_t first = 0; first < iterations; first += kWarpSize) {
      const int64_t index = first + lane();
      active_lanes_ = __ballot_sync(kAllLanes, index < iterations);
      if (index < iterations) body(first_row + index / width, static_cast<int32_t>(index % width));
    }
  }

  // Lanes with the same counter take consecutive indices in lane order, and the last one updates the counter.
  __device__ int32_t allocate_index(int32_t& counter, bool is_needed) const {
    const auto key = static_cast<unsigned long long>(is_needed ? reinterpret_cast<uintptr_t>(&counter) : 0);
    const uint32_t matching_lanes = __match_any_sync(active_lanes_, key);
    const int32_t index = is_needed ? counter + __popc(matching_lanes & ((1U << lane()) - 1)) : -1;
    __syncwarp(active_lanes_);
    if (is_needed && matching_lanes >> lane() == 1) counter = index + 1;
    __syncwarp(active_lanes_);
    return index;
  }

  // Each lane scans a few adjacent values, whose loads are then in flight together.
  template <class Value, class Store>
  __device__ static int64_t scan(int64_t count, Value value, Store store) {
    constexpr int kMaxPerLane = 4;
    const int per_lane = count > kWarpSize ? kMaxPerLane : 1;
    long long carry = 0;
#pragma unroll 1
    for (int64_t first = 0; first < count; first += int64_t{per_lane} * kWarpSize) {
      const int64_t lane_first = first + int64_t{lane()} * per_lane;
      long long values[kMaxPerLane];
      long long lane_sum = 0;
#pragma unroll
      for (int i = 0; i < kMaxPerLane; ++i)
        lane_sum += values[i] = i < per_lane && lane_first + i < count ? value(lane_first + i) : 0;
      long long inclusive = lane_sum;
      for (int32_t distance = 1; distance < kWarpSize; distance *= 2) {
        const long long lower = __shfl_up_sync(kAllLanes, inclusive, distance);
        if (lane() >= distance) inclusive += lower;
      }
      long long sum = carry + inclusive - lane_sum;
#pragma unroll
      for (int i = 0; i < kMaxPerLane; sum += values[i++]) {
        if (i < per_lane && lane_first + i < count) store(lane_first + i, sum);
      }
      carry += __shfl_sync(kAllLanes, inclusive, kWarpSize - 1);
    }
    return carry;
  }

  template <class T>
  __device__ static void copy(T* to, const T* from, int64_t count) {
    tokenferry::detail::copy_units<T>(to, from, count * int64_t{sizeof(T)}, lane(), kWarpSize);
  }

  __device__ static void fill(void* to, uint8_t byte, int64_t bytes) {
    auto* first = static_cast<uint8_t*>(to);
    const auto to_boundary = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(first) % sizeof(uint4));
    const int64_t head = to_boundary < bytes ? to_boundary : bytes;
    const int64_t vectors = (bytes - head) / int64_t{sizeof(uint4)};
    const int64_t tail = head + vectors * int64_t{sizeof(uint4)} + lane();
    const uint32_t word = byte * 0x01010101U;
    if (lane() < head) first[lane()] = byte;
    for (int64_t i = lane(); i < vectors; i += kWarpSize)
      reinterpret_cast<uint4*>(first + head)[i] = {word, word, word, word};
    if (tail < bytes) first[tail] = byte;
  }

  __device__ static bool is_leader() { return lane() == 0; }
  __device__ static void sync() { __syncwarp(); }

 private:
  uint32_t active_lanes_ = kAllLanes;
};

}  // namespace tokenferry::cuda
