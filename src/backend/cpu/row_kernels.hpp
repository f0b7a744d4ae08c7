// Per-row loops for each instruction set. All give bit-identical results, except for dot products.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/quantize.hpp"
#include "base/rows.hpp"

namespace tokenferry::cpu {

inline constexpr int64_t kCacheLineBytes = 64;

inline int64_t get_bytes_to_cache_line(const std::byte* destination) {
  return static_cast<int64_t>(-reinterpret_cast<uintptr_t>(destination) % kCacheLineBytes);
}

struct SummedRow {
  RowFormat format;
  std::byte* destination;
  std::span<const Term> terms;
  std::span<const Term> next;  // the terms of the next sum, prefetched near the end of this one
  bool streaming;
};

struct QuantizedRow {
  RowFormat format;
  Quantization quantization;
  const std::byte* values;
  std::span<std::byte* const> destinations;
  bool streaming;  // requires cache-line aligned destinations
  float* scales;
};

struct RowKernels {
  std::string_view name;
  bool vector_fills_line;

  // Copies with non-temporal stores, and prefetches `bytes` bytes at `next`.
  void (*copy_streaming)(std::byte* to, const std::byte* from, int64_t bytes, const std::byte* next);

  // Starts at zero, applies one float32 fused multiply-add per term, and rounds once.
  void (*sum)(const SummedRow& row);

  // One target of scatter_scaled, bit-identical to a sum of that single term. Prefetches `next` and the row
  // after `row`.
  void (*scale_row)(const RowFormat& format, const std::byte* row, const ScaledTarget& target,
                    const std::byte* next, bool streaming);

  // Prefetches the following row.
  void (*quantize)(const QuantizedRow& row);
  void (*dequantize)(const Dequantization& job, int64_t row);

  // Orders streamed stores before later ones, such as a signal.
  void (*finish_streaming)();
};

// The kernels that this processor supports, fastest first.
const std::vector<RowKernels>& get_supported_row_kernels();

// Returns the fastest if `name` is empty. Throws std::invalid_argument if `name` is unsupported.
const RowKernels& get_row_kernels(std::string_view name);

}  // namespace tokenferry::cpu
