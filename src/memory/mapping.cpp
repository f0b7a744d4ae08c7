// Unmaps the gaps between retained ranges. No page is unmapped twice, since its address may have been reused.
#include "memory/mapping.hpp"

#include <sys/mman.h>

#include <algorithm>

namespace tokenferry::internal {
namespace {

void unmap_pages(std::byte* first, std::byte* last) {
  if (first < last) ::munmap(first, last - first);
}

std::byte* get_end(ByteRange range) { return range.data() + range.size(); }

}  // namespace

void Mapping::retain(ByteRange range) {
  const std::lock_guard lock(mutex_);
  if (!range.empty()) retained_pages_.emplace(range.data(), round_out_to_pages(range));
}

void Mapping::release(ByteRange range) {
  if (range.empty()) return;
  const std::lock_guard lock(mutex_);
  const auto next = retained_pages_.erase(retained_pages_.find(range.data()));
  if (!is_closed_) return;
  const ByteRange pages = round_out_to_pages(range);
  unmap_pages(next == retained_pages_.begin() ? pages.data()
                                              : std::max(pages.data(), get_end(std::prev(next)->second)),
              next == retained_pages_.end() ? get_end(pages) : std::min(get_end(pages), next->second.data()));
}

void Mapping::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  std::byte* first = range_.data();
  for (const auto& [address, pages] : retained_pages_) {
    unmap_pages(first, pages.data());
    first = get_end(pages);
  }
  unmap_pages(first, get_end(range_));
}

}  // namespace tokenferry::internal
