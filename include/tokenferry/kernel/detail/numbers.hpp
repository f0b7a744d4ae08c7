// Array element types, and the conversions that define the library's rounding.
#pragma once

#include <cstdint>
#include <cstring>

#include "tokenferry/kernel/detail/portable.hpp"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace tokenferry {

enum class DType : int32_t { bfloat16, float16, float32, int32, int64, boolean, int8, uint8, float8_e4m3fn };

// The quantization of dispatched rows. docs/quantization.md specifies the rounding.
enum class Quantization : int32_t {
  none,
  int8,     // one scale per token
  fp8,      // float8_e4m3fn, with one scale per 128 channels
  fp8_pow2  // the same, with scales that are powers of two
};

TOKENFERRY_HD constexpr int64_t element_bytes(DType dtype) {
  switch (dtype) {  // no default, so that the compiler reports a missing enumerator
    case DType::boolean:
    case DType::int8:
    case DType::uint8:
    case DType::float8_e4m3fn:
      return 1;
    case DType::bfloat16:
    case DType::float16:
      return 2;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::int64:
      break;
  }
  return 8;
}

// std::bit_cast cannot be called from device code.
template <class To, class From>
TOKENFERRY_HD To bit_cast(const From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// Processors differ in the sign and payload of a computed NaN, so results store one canonical NaN: all bits
// set except the sign.
inline constexpr uint32_t kNanBits = 0x7fffffff;
inline constexpr uint32_t kMagnitudeMask = 0x7fffffff;  // clears the sign bit
inline constexpr uint32_t kInfinityBits = 0x7f800000;

// `value` / 2^`shift`, rounded to nearest, ties to even.
TOKENFERRY_HD constexpr uint32_t shift_right_rounded(uint32_t value, uint32_t shift) {
  return (value + (1U << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  TOKENFERRY_HD explicit BFloat16(float value) {
    const auto wide = bit_cast<uint32_t>(value);
    bits = static_cast<uint16_t>((wide & kMagnitudeMask) > kInfinityBits ? kNanBits >> 16
                                                                         : shift_right_rounded(wide, 16));
  }
  TOKENFERRY_HD explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
#ifdef __CUDA_ARCH__
  TOKENFERRY_HD explicit Float16(float value) : bits(__half_as_ushort(__float2half_rn(value))) {}
  TOKENFERRY_HD explicit operator float() const { return __half2float(__ushort_as_half(bits)); }
#else
  TOKENFERRY_HD explicit Float16(float value) {
    const auto wide = bit_cast<uint32_t>(value);
    const uint32_t magnitude = wide & kMagnitudeMask;
    uint32_t narrow = (wide >> 16) & kSign;
    if (magnitude > kInfinityBits) {
      narrow = kNanBits >> 16;
    } else if (magnitude >= kRebias + (kInfinity << kDroppedBits)) {
      narrow |= kInfinity;
    } else if (magnitude >= kRebias + (kSmallestNormal << kDroppedBits)) {
      narrow |= shift_right_rounded(magnitude - kRebias, kDroppedBits);
    } else {
      // The float32 ulp at 0.5 is 2^-24, the spacing of float16 subnormals, so the addition rounds.
      narrow |= bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5F) - bit_cast<uint32_t>(0.5F);
    }
    bits = static_cast<uint16_t>(narrow);
  }
  TOKENFERRY_HD explicit operator float() const {
    const uint32_t magnitude = bits & (kSign - 1);
    uint32_t wide = (magnitude << kDroppedBits) + kRebias;
    if (magnitude >= kInfinity) wide |= kInfinityBits;
    if (magnitude < kSmallestNormal) wide = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return bit_cast<float>(wide | (bits & kSign) << 16);
  }

 private:
  static constexpr uint32_t kSign = 0x8000, kInfinity = 0x7c00, kSmallestNormal = 0x400;
  static constexpr uint32_t kDroppedBits = 13, kRebias = (127 - 15) << 23;
#endif
};

// float8_e4m3fn. It has no infinity: conversion saturates at 448.
struct Float8 {
  uint8_t bits;

  Float8() = default;
  TOKENFERRY_HD explicit Float8(float value) {
    const auto wide = bit_cast<uint32_t>(value);
    const uint32_t magnitude = wide & kMagnitudeMask;
    uint32_t narrow = (wide >> 24) & kSign;
    if (magnitude > kInfinityBits) {
      narrow = kNan;
    } else if (magnitude >= kRebias + (kLargest << kDroppedBits)) {
      narrow |= kLargest;
    } else if (magnitude >= kRebias + (kSmallestNormal << kDroppedBits)) {
      narrow |= shift_right_rounded(magnitude - kRebias, kDroppedBits);
    } else {
      // The float32 ulp at 2^14 is 2^-9, the spacing of float8 subnormals, so the addition rounds.
      narrow |= bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0x1p14F) - bit_cast<uint32_t>(0x1p14F);
    }
    bits = static_cast<uint8_t>(narrow);
  }
  TOKENFERRY_HD explicit operator float() const {
    const uint32_t magnitude = bits & kNan;
    uint32_t wide = magnitude == kNan ? kNanBits : (magnitude << kDroppedBits) + kRebias;
    if (magnitude < kSmallestNormal) wide = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-9F);
    return bit_cast<float>(wide | (bits & kSign) << 24);
  }

 private:
  static constexpr uint32_t kSign = 0x80, kNan = 0x7f, kLargest = 0x7e, kSmallestNormal = 8;
  static constexpr uint32_t kDroppedBits = 20, kRebias = (127 - 7) << 23;
};

// Rounds a float32 sum to the output element type, with NaN canonicalized.
template <class Element>
TOKENFERRY_HD Element round_sum(float sum) {
  return Element((bit_cast<uint32_t>(sum) & kMagnitudeMask) > kInfinityBits ? bit_cast<float>(kNanBits)
                                                                            : sum);
}

}  // namespace tokenferry
