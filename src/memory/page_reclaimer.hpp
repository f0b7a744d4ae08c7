// Decides when resident pages have been idle for long enough to be released to the operating system.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "memory/extent.hpp"

namespace tokenferry::internal {

// Time is measured in uses. The window starts short, so that the pages of one large batch are soon released.
// It doubles whenever released pages are used again, so that a periodic workload converges to no page faults.
class PageReclaimer {
 public:
  // `first_byte`, a multiple of kChunkBytes, is the start of the tracked range.
  explicit PageReclaimer(int64_t first_byte = 0) : first_byte_(first_byte) {}

  // With `is_sparse`, the user may leave pages untouched, so they do not count as resident. Returns whether
  // any of the pages is in use for the first time since it was released.
  bool use(Extent extent, bool is_sparse = false);
  // The length of the longest prefix of `extent` that has at most `nonresident_bytes` of non-resident pages.
  int64_t get_prefix_bytes_within_budget(Extent extent, int64_t nonresident_bytes) const;
  bool is_sweep_due() const { return use_count_ >= window_; }
  // Calls `discard` for the chunks in `free_extents` that have not been used since the previous sweep.
  void sweep(std::span<const Extent> free_extents, const std::function<void(Extent)>& discard);
  // Like sweep(), but regardless of when the chunks were last used.
  void release_free_pages(std::span<const Extent> free_extents, const std::function<void(Extent)>& discard);

 private:
  enum class ChunkState : uint8_t { untouched, discarded, idle, used };

  int64_t first_byte_;
  std::vector<ChunkState> chunks_;
  std::vector<uint8_t> is_sparse_;  // by chunk: all uses since its release were sparse
  int64_t use_count_ = 0;
  int64_t window_ = 32;
  bool refaulted_ = false;
};

}  // namespace tokenferry::internal
