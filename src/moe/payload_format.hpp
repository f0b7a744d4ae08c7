// The wire format of a token: a row, and optionally its scales.
#pragma once

#include <cstdint>

#include "base/quantize.hpp"
#include "base/rows.hpp"

namespace tokenferry::moe {

struct PayloadFormat {
  enum PayloadPart : int32_t { payload, scales, part_count };

  Quantization quantization;  // applied while sending
  int32_t payload_bytes;
  int32_t scale_bytes;

  static PayloadFormat from_row(const RowFormat& row, Quantization quantization) {
    if (quantization == Quantization::none) return {quantization, static_cast<int32_t>(row.bytes), 0};
    const int64_t blocks = divide_up(row.hidden, get_scale_block_size(quantization, row.hidden));
    return {quantization, static_cast<int32_t>(row.hidden), static_cast<int32_t>(blocks * sizeof(float))};
  }

  TOKENFERRY_HD int64_t bytes(int32_t part) const { return part == payload ? payload_bytes : scale_bytes; }

  // In a receive buffer the scales follow their row. Both are 16-byte aligned for GPU vector accesses, and
  // long rows are cache-line aligned.
  TOKENFERRY_HD int64_t get_staged_offset(int32_t part) const {
    return part == payload ? 0 : round_up(payload_bytes, 16);
  }
  TOKENFERRY_HD int64_t staged_bytes() const {
    return scale_bytes == 0
               ? payload_bytes
               : round_up(get_staged_offset(scales) + scale_bytes, payload_bytes < 1024 ? 16 : 64);
  }
};

}  // namespace tokenferry::moe
