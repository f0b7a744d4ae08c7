// The GPU's scatter_scaled: a single-term reduce for each target, then one warp for each dot product.
#pragma once

#include "backend/cuda/kernels/quantize.cuh"
#include "backend/cuda/kernels/reduce.cuh"

namespace tokenferry::cuda {

template <class Element>
__device__ float compute_warp_dot(const std::byte* a, const std::byte* b, int64_t hidden,
                                  bool is_vectorized) {
  float sum = 0;
  for (int64_t at = int64_t{lane()} * kGroupSize; at < hidden; at += int64_t{kWarpSize} * kGroupSize) {
    const auto left = ValueGroup<Element>::load(a + at * sizeof(Element), hidden - at, is_vectorized);
    const auto right = ValueGroup<Element>::load(b + at * sizeof(Element), hidden - at, is_vectorized);
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i)
      sum = fmaf(static_cast<float>(left.values[i]), static_cast<float>(right.values[i]), sum);
  }
  for (int32_t distance = 1; distance < kWarpSize; distance *= 2)
    sum += __shfl_sync(kAllLanes, sum, lane() ^ distance);
  return sum;
}

template <class From, class GetTarget>
__device__ void scatter_scaled_rows(WarpGroup warps, const RowJob& job, From from, GetTarget get_target) {
  const auto get_pair_target = [&](int64_t pair) {
    return get_target(pair / job.fanout, static_cast<int32_t>(pair % job.fanout));
  };
  reduce_rows(
      warps, {job.format, job.count * job.fanout, 1, job.alignment_bits, job.fanout_rows},
      [&](int64_t pair) { return get_pair_target(pair).destination; },
      [&](int64_t pair, int32_t) { return Term{from(pair / job.fanout), get_pair_target(pair).weight}; });

  const bool is_vectorized = job.format.hidden % kGroupSize == 0 && is_aligned_to<uint4>(job);
  for (int64_t pair = warps.index; pair < job.count * job.fanout; pair += warps.count) {
    const ScaledTarget target = get_pair_target(pair);
    if (target.dot_operand == nullptr) continue;
    visit_element_type(job.format.dtype, [&](auto element) {
      const float product = compute_warp_dot<decltype(element)>(from(pair / job.fanout), target.dot_operand,
                                                                job.format.hidden, is_vectorized);
      if (lane() == 0) *target.dot_product = product;
    });
  }
}

}  // namespace tokenferry::cuda
