// Gives a forked child private copies of results in shared memory, which its parent goes on to reuse.
#pragma once

#include <functional>
#include <vector>

#include "base/fork.hpp"
#include "memory/pages.hpp"

namespace tokenferry::internal {

class ForkSnapshot {
 public:
  // Before each fork, `get_ranges()` returns the memory to copy, in any order.
  explicit ForkSnapshot(std::function<std::vector<ByteRange>()> get_ranges);

 private:
  struct Copy {
    ByteRange pages;
    std::byte* address;  // null if the copy could not be allocated
  };

  void copy_ranges();
  void drop_copies();
  void install_copies();

  std::function<std::vector<ByteRange>()> get_ranges_;
  std::vector<Copy> copies_;
  ForkHandler handler_;  // last, so that it is unregistered first
};

}  // namespace tokenferry::internal
