// The limits that a segment's full size counts against, whether or not its pages are touched.
#pragma once

#include <cstdint>
#include <string>

namespace tokenferry::internal {

// Under vm.overcommit_memory=2, a page that cannot be committed at its first access raises SIGBUS. In that
// mode a segment commits all its pages at creation, and never releases them.
bool is_strict_overcommit();

struct MemoryLimit {
  int64_t free_bytes = INT64_MAX;
  std::string description;  // for error messages: follows "..., but ", and ends with how to raise the limit
};

// The bytes of private memory that `ulimit -d` leaves.
int64_t get_free_data_bytes();

// The limit among `ulimit -v`, `ulimit -f` and strict overcommit that leaves the fewest bytes for a new
// segment.
MemoryLimit get_tightest_limit();
// `ulimit -v`, the only limit that applies to mapping an existing segment.
MemoryLimit get_address_space_limit();

}  // namespace tokenferry::internal
