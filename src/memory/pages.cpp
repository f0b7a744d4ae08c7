// Queries residency with mincore.
#include "memory/pages.hpp"

#include <sys/mman.h>

#include <algorithm>

namespace tokenferry::internal {
namespace {

std::byte* round_down_to_page(std::byte* address) {
  return address - reinterpret_cast<uintptr_t>(address) % ::getpagesize();
}
std::byte* round_up_to_page(std::byte* address) { return round_down_to_page(address + ::getpagesize() - 1); }

}  // namespace

ByteRange round_out_to_pages(ByteRange range) {
  if (range.empty()) return {};
  return {round_down_to_page(range.data()), round_up_to_page(range.data() + range.size())};
}

ByteRange round_in_to_pages(ByteRange range) {
  std::byte* const first = round_up_to_page(range.data());
  return {first, std::max(first, round_down_to_page(range.data() + range.size()))};
}

std::vector<ByteRange> find_resident_runs(ByteRange pages) {
  const auto page_bytes = static_cast<size_t>(::getpagesize());
  std::vector<unsigned char> states(pages.size() / page_bytes, 1);  // if mincore fails, all count as resident
  ::mincore(pages.data(), pages.size(), states.data());
  const auto is_resident = [](unsigned char state) { return (state & 1) != 0; };
  std::vector<ByteRange> runs;
  for (auto first = std::ranges::find_if(states, is_resident); first != states.end();) {
    const auto last = std::find_if_not(first, states.end(), is_resident);
    runs.push_back(pages.subspan((first - states.begin()) * page_bytes, (last - first) * page_bytes));
    first = std::find_if(last, states.end(), is_resident);
  }
  return runs;
}

int64_t count_resident_prefix_bytes(ByteRange range) {
  constexpr size_t kStepBytes = 2 << 20;
  size_t resident_bytes = 0;
  for (ByteRange pages = round_out_to_pages(range); !pages.empty();) {
    const size_t step = std::min(kStepBytes, pages.size());
    const std::vector<ByteRange> runs = find_resident_runs(pages.first(step));
    if (runs.empty()) break;
    for (const ByteRange run : runs) resident_bytes += run.size();
    pages = pages.subspan(step);
  }
  return static_cast<int64_t>(std::min(resident_bytes, range.size()));
}

// A read would only map the shared zero page in private memory.
void commit_pages(ByteRange range) {
  for (size_t offset = 0; offset < range.size(); offset += ::getpagesize())
    static_cast<volatile std::byte&>(range[offset]) = {};
}

}  // namespace tokenferry::internal
