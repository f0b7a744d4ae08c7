// Tracks the use of each chunk, and releases runs of idle chunks.
#include "memory/page_reclaimer.hpp"

#include <algorithm>

#include "memory/segment.hpp"

namespace tokenferry::internal {
namespace {

constexpr int64_t kMaxWindow = 1 << 16;
// Releasing this little is not worth a system call, nor the page faults when batch sizes vary slightly.
constexpr int64_t kMaxRetainedChunks = (int64_t{2} << 20) / kChunkBytes;

}  // namespace

bool PageReclaimer::use(Extent extent, bool is_sparse) {
  ++use_count_;
  const int64_t end = divide_up(extent.end() - first_byte_, kChunkBytes);
  if (end > std::ssize(chunks_)) {
    chunks_.resize(end, ChunkState::untouched);
    is_sparse_.resize(end);
  }
  bool has_new_pages = false;
  for (int64_t i = (extent.offset - first_byte_) / kChunkBytes; i < end; ++i) {
    const bool is_new = chunks_[i] == ChunkState::untouched || chunks_[i] == ChunkState::discarded;
    has_new_pages |= is_new || (is_sparse_[i] != 0 && !is_sparse);
    is_sparse_[i] = is_sparse && (is_new || is_sparse_[i] != 0) ? 1 : 0;
    refaulted_ |= chunks_[i] == ChunkState::discarded;
    chunks_[i] = ChunkState::used;
  }
  return has_new_pages;
}

int64_t PageReclaimer::get_prefix_bytes_within_budget(Extent extent, int64_t nonresident_bytes) const {
  if (nonresident_bytes >= extent.bytes) return extent.bytes;
  int64_t nonresident_chunks = nonresident_bytes / kChunkBytes;
  int64_t i = (extent.offset - first_byte_) / kChunkBytes;
  for (; i < std::ssize(chunks_) && first_byte_ + i * kChunkBytes < extent.end(); ++i) {
    if ((chunks_[i] == ChunkState::idle || chunks_[i] == ChunkState::used) && is_sparse_[i] == 0) continue;
    if (nonresident_chunks == 0) break;
    --nonresident_chunks;
  }
  return std::clamp<int64_t>(first_byte_ + (i + nonresident_chunks) * kChunkBytes - extent.offset, 0,
                             extent.bytes);
}

void PageReclaimer::release_free_pages(std::span<const Extent> free_extents,
                                       const std::function<void(Extent)>& discard) {
  std::ranges::replace(chunks_, ChunkState::used, ChunkState::idle);
  sweep(free_extents, discard);
}

void PageReclaimer::sweep(std::span<const Extent> free_extents, const std::function<void(Extent)>& discard) {
  if (refaulted_) window_ = std::min(window_ * 2, kMaxWindow);
  refaulted_ = false;
  use_count_ = 0;

  const auto chunk_at = [&](int64_t index) { return chunks_.begin() + std::min(index, std::ssize(chunks_)); };
  std::vector<std::span<ChunkState>> runs;
  int64_t idle_chunks = 0;
  for (const Extent& free_extent : free_extents) {
    const auto end = chunk_at((free_extent.end() - first_byte_) / kChunkBytes);
    for (auto first = chunk_at(divide_up(free_extent.offset - first_byte_, kChunkBytes)); first < end;) {
      first = std::find(first, end, ChunkState::idle);
      const auto last = std::find_if(first, end, [](ChunkState chunk) { return chunk != ChunkState::idle; });
      if (first != last) runs.emplace_back(first, last);
      idle_chunks += last - first;
      first = last;
    }
  }
  if (idle_chunks > kMaxRetainedChunks) {
    for (const std::span<ChunkState> run : runs) {
      discard({first_byte_ + (run.data() - chunks_.data()) * kChunkBytes, std::ssize(run) * kChunkBytes});
      std::ranges::fill(run, ChunkState::discarded);
    }
  }
  std::ranges::replace(chunks_, ChunkState::used, ChunkState::idle);
}

}  // namespace tokenferry::internal
