// The parent copies the pages before the fork, and the child moves the copies to the original addresses.
#include "memory/fork_snapshot.hpp"

#include <sys/mman.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <cstring>

namespace tokenferry::internal {
namespace {

// Merges the ranges that share a page.
std::vector<ByteRange> merge_into_page_runs(std::vector<ByteRange> ranges) {
  std::ranges::sort(ranges, {}, &ByteRange::data);
  std::vector<ByteRange> runs;
  for (const ByteRange range : ranges) {
    const ByteRange pages = round_out_to_pages(range);
    if (pages.empty()) continue;
    if (!runs.empty() && pages.data() <= runs.back().data() + runs.back().size()) {
      runs.back() = {runs.back().data(), pages.data() + pages.size()};
    } else {
      runs.push_back(pages);
    }
  }
  return runs;
}

// Reading would commit the untouched pages of a static batch. mincore reports swapped pages as untouched too,
// so it is used only while swap is empty.
std::vector<ByteRange> find_written_runs(ByteRange pages) {
  struct sysinfo system{};
  const bool is_swap_unused = ::sysinfo(&system) == 0 && system.freeswap == system.totalswap;
  return is_swap_unused ? find_resident_runs(pages) : std::vector{pages};
}

}  // namespace

ForkSnapshot::ForkSnapshot(std::function<std::vector<ByteRange>()> get_ranges)
    : get_ranges_(std::move(get_ranges)),
      handler_({[this] { copy_ranges(); }, [this] { drop_copies(); }, [this] { install_copies(); }}) {}

void ForkSnapshot::copy_ranges() {
  for (const ByteRange pages : merge_into_page_runs(get_ranges_())) {
    void* const address = ::mmap(nullptr, pages.size(), PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    const Copy& copy =
        copies_.emplace_back(pages, address == MAP_FAILED ? nullptr : static_cast<std::byte*>(address));
    if (copy.address == nullptr) continue;
    for (const ByteRange run : find_written_runs(pages))
      std::memcpy(copy.address + (run.data() - pages.data()), run.data(), run.size());
  }
}

void ForkSnapshot::drop_copies() {
  for (const Copy& copy : std::exchange(copies_, {})) {
    if (copy.address != nullptr) ::munmap(copy.address, copy.pages.size());
  }
}

// A fork handler cannot report an error. So without a copy the pages fault, rather than show other rows.
void ForkSnapshot::install_copies() {
  for (const auto& [pages, address] : copies_) {
    if (address == nullptr || ::mremap(address, pages.size(), pages.size(), MREMAP_MAYMOVE | MREMAP_FIXED,
                                       pages.data()) == MAP_FAILED)
      ::mprotect(pages.data(), pages.size(), PROT_NONE);
  }
}

}  // namespace tokenferry::internal
