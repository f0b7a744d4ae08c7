// Scalar definition of quantization. The row kernels of every executor match it bit for bit.
#pragma once

#include <cmath>
#include <cstdint>

#include "tokenferry/kernel/detail/numbers.hpp"

namespace tokenferry {

inline constexpr int64_t kFp8Block = 128;

// Returns the number of channels that share a scale.
TOKENFERRY_HD constexpr int64_t get_scale_block_size(Quantization quantization, int64_t hidden) {
  return quantization == Quantization::int8 ? hidden : kFp8Block;
}

// Returns the bits of |value|. Their integer order is that of the magnitudes, with NaN above infinity.
TOKENFERRY_HD uint32_t get_magnitude_bits(float value) { return bit_cast<uint32_t>(value) & kMagnitudeMask; }

// Quantization stores value * factor; dequantization returns stored * scale.
struct Scaling {
  float factor;
  float scale;
};

// `max_bits` is the maximum of the block's magnitude bits. A block with NaN or infinity gets a NaN scale.
TOKENFERRY_HD Scaling compute_scaling(Quantization quantization, uint32_t max_bits) {
  constexpr float kMaxFp8 = 448;
  constexpr uint32_t kMantissaMask = 0x7fffff;
  const auto nan = bit_cast<float>(kNanBits);
  if (max_bits >= kInfinityBits) return {nan, nan};
  const auto max_value = bit_cast<float>(max_bits);
  if (quantization == Quantization::int8) {
    const float factor = 127 / (max_value + 1e-12F);
    return {factor, 1 / factor};
  }
  const float range = max_value > 1e-4F ? max_value : 1e-4F;
  if (quantization == Quantization::fp8) return {kMaxFp8 / range, range / kMaxFp8};
  const auto scale = bit_cast<float>((bit_cast<uint32_t>(range / kMaxFp8) + kMantissaMask) & ~kMantissaMask);
  return {1 / scale, scale};
}

// `factor` is that of the value's block, so value * factor is in range or NaN. int8 stores NaN as 0.
TOKENFERRY_HD uint8_t quantize_value(Quantization quantization, float value, float factor) {
  const float scaled = value * factor;
  if (quantization != Quantization::int8) return Float8(scaled).bits;
  return get_magnitude_bits(scaled) > kInfinityBits
             ? 0
             : static_cast<uint8_t>(static_cast<int32_t>(rintf(scaled)));
}

// The float32 bits of the maximum finite value of Element.
template <class Element>
inline constexpr uint32_t kMaxFiniteBits = 0x7f7fffff;
template <>
inline constexpr uint32_t kMaxFiniteBits<BFloat16> = 0x7f7f0000;
template <>
inline constexpr uint32_t kMaxFiniteBits<Float16> = 0x477fe000;

// Saturates, because quantization may have rounded a value near the maximum up.
template <class Element>
TOKENFERRY_HD Element dequantize_value(DType stored_dtype, uint8_t stored, float scale) {
  const float value = scale * (stored_dtype == DType::int8 ? static_cast<float>(static_cast<int8_t>(stored))
                                                           : static_cast<float>(bit_cast<Float8>(stored)));
  const auto max_value = bit_cast<float>(kMaxFiniteBits<Element>);
  return round_sum<Element>(value > max_value ? max_value : value < -max_value ? -max_value : value);
}

// Arguments of dequantize(): `stored` is [rows, hidden] int8 or fp8, and `out` is [rows, hidden] of `dtype`.
struct Dequantization {
  const uint8_t* stored;
  DType stored_dtype;
  const float* scales;  // [rows, ceil(hidden / block)]
  int64_t rows;
  int64_t hidden;
  int64_t block;
  std::byte* out;
  DType dtype;
};

}  // namespace tokenferry
