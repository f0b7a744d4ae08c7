// The address range of a segment. Results may outlive the segment; each then keeps only its own pages.
#pragma once

#include <map>
#include <mutex>

#include "memory/pages.hpp"

namespace tokenferry::internal {

class Mapping {
 public:
  // Takes ownership of `range`, which mmap returned.
  explicit Mapping(ByteRange range) : range_(range) {}

  // Keeps the pages of `range` mapped until release(). Retained ranges may share pages, but no bytes.
  void retain(ByteRange range);
  void release(ByteRange range);
  // Unmaps all pages that are not retained, and the others as they are released.
  void close();

 private:
  ByteRange range_;
  std::mutex mutex_;
  std::map<std::byte*, ByteRange> retained_pages_;  // by the first byte of the retained range
  bool is_closed_ = false;
};

}  // namespace tokenferry::internal
