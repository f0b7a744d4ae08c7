// Page rounding and residency of mapped memory.
#pragma once

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace tokenferry::internal {

using ByteRange = std::span<std::byte>;

// The pages that overlap `range`.
ByteRange round_out_to_pages(ByteRange range);
// The pages that lie entirely within `range`.
ByteRange round_in_to_pages(ByteRange range);

// The runs of `pages` that are in memory, in ascending order. A page in swap is not.
std::vector<ByteRange> find_resident_runs(ByteRange pages);
// The resident bytes at the start of `range`, up to its first large gap. Its cost grows with the result.
int64_t count_resident_prefix_bytes(ByteRange range);

// Commits the pages of `range`, whose contents nothing else may be using.
void commit_pages(ByteRange range);

}  // namespace tokenferry::internal
