// Splits the rows of a job into chunks, each processed by one warp.
#pragma once

#include "backend/cuda/kernels/subgroup.cuh"
#include "base/rows.hpp"

namespace tokenferry::cuda {

// The warps that share a loop, and the calling warp's index among them.
struct WarpGroup {
  int32_t index;
  int32_t count;

  // Consecutive indices are in different blocks, so that a small job spreads over the multiprocessors.
  __device__ static WarpGroup from_blocks(int32_t blocks) {
    return {static_cast<int32_t>(threadIdx.x / kWarpSize * blocks + blockIdx.x), blocks * kWarps};
  }
};

// Whether all rows start and end on multiples of sizeof(Unit). The library's own arrays are always aligned.
template <class Unit>
__device__ bool is_aligned_to(const RowJob& job) {
  return (reinterpret_cast<uintptr_t>(job.alignment_bits) | job.format.bytes) % sizeof(Unit) == 0;
}

struct RowChunk {
  int64_t row;
  int32_t offset;
  int32_t bytes;
};

class RowChunks {
 public:
  // Chunks of about equal size, which is a multiple of `step` and at most `max_bytes`, itself a multiple of
  // `step`.
  __device__ RowChunks(const RowJob& job, int64_t max_bytes, int32_t step)
      : row_bytes_(static_cast<int32_t>(job.format.bytes)),
        bytes_(static_cast<int32_t>(round_up(divide_up(row_bytes_, divide_up(row_bytes_, max_bytes)), step))),
        per_row_(static_cast<int32_t>(divide_up(row_bytes_, bytes_))),
        count_(job.count * per_row_) {}

  // The largest chunks that still give each warp several.
  __device__ static RowChunks split(WarpGroup warps, const RowJob& job, int32_t step) {
    const int64_t per_row = divide_up(int64_t{4} * warps.count, job.count > 0 ? job.count : 1);
    return {job, round_up(divide_up(job.format.bytes, per_row), step), step};
  }

  __device__ int64_t count() const { return count_; }
  __device__ RowChunk operator[](int64_t index) const {
    const int32_t offset = static_cast<int32_t>(index % per_row_) * bytes_;
    return {index / per_row_, offset, row_bytes_ - offset < bytes_ ? row_bytes_ - offset : bytes_};
  }

 private:
  int32_t row_bytes_;
  int32_t bytes_;
  int32_t per_row_;
  int64_t count_;
};

}  // namespace tokenferry::cuda
