// Byte ranges of a heap.
#pragma once

#include <cstdint>

#include "tokenferry/kernel/detail/portable.hpp"

namespace tokenferry::internal {

struct Extent {
  int64_t offset = 0;
  int64_t bytes = 0;

  TOKENFERRY_HD int64_t end() const { return offset + bytes; }
};

// Free extents in ascending order, which a rank sends to its peers before the receive size is known.
struct Reservation {
  static constexpr int kExtents = 4;
  Extent extents[kExtents];

  // The index of the first extent of at least `bytes`, or -1. All ranks compute the same index.
  TOKENFERRY_HD int find_extent(int64_t bytes) const {
    for (int i = 0; i < kExtents; ++i) {
      if (extents[i].bytes >= bytes) return i;
    }
    return -1;
  }
  TOKENFERRY_HD int64_t get_largest_bytes() const {
    int64_t largest = 0;
    for (const Extent& extent : extents) largest = extent.bytes > largest ? extent.bytes : largest;
    return largest;
  }
};

}  // namespace tokenferry::internal
