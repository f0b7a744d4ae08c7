// Reads resource limits and the kernel's commit limit.
#include "memory/memory_limits.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <format>

#include "base/proc_files.hpp"
#include "memory/cgroup.hpp"

namespace tokenferry::internal {
namespace {

std::optional<int64_t> get_soft_limit(decltype(RLIMIT_AS) resource) {
  rlimit limit{};
  if (::getrlimit(resource, &limit) < 0 || limit.rlim_cur >= INT64_MAX) return std::nullopt;
  return static_cast<int64_t>(limit.rlim_cur);
}

MemoryLimit get_file_size_limit() {
  const std::optional<int64_t> limit = get_soft_limit(RLIMIT_FSIZE);
  if (!limit) return {};
  return {*limit, std::format("`ulimit -f` limits shared memory files to {} bytes: raise it", *limit)};
}

MemoryLimit get_commit_limit() {
  const int64_t limit = sum_integers("/proc/meminfo", {"CommitLimit:"}) << 10;
  const int64_t available_bytes =
      std::max<int64_t>(limit - (sum_integers("/proc/meminfo", {"Committed_AS:"}) << 10), 0);
  return {available_bytes,
          std::format("vm.overcommit_memory is 2 and leaves {} of {} bytes: raise vm.overcommit_ratio",
                      available_bytes, limit)};
}

}  // namespace

bool is_strict_overcommit() {
  static const bool strict = read_integer("/proc/sys/vm/overcommit_memory") == 2;
  return strict;
}

MemoryLimit get_address_space_limit() {
  const std::optional<int64_t> limit = get_soft_limit(RLIMIT_AS);
  if (!limit) return {};
  const int64_t used = read_integer("/proc/self/statm").value_or(0) * ::getpagesize();
  const int64_t available_bytes = std::max<int64_t>(*limit - used, 0);
  return {available_bytes,
          std::format("`ulimit -v` leaves {} of {} bytes: raise it", available_bytes, *limit)};
}

int64_t get_free_data_bytes() {
  const std::optional<int64_t> limit = get_soft_limit(RLIMIT_DATA);
  return limit ? std::max<int64_t>(*limit - (sum_integers("/proc/self/status", {"VmData:"}) << 10), 0)
               : INT64_MAX;
}

MemoryLimit get_tightest_limit() {
  const bool strict = is_strict_overcommit();
  return std::ranges::min(
      {get_address_space_limit(), get_file_size_limit(), strict ? get_commit_limit() : MemoryLimit(),
       strict ? Cgroup().get_limit() : MemoryLimit()},
      {}, &MemoryLimit::free_bytes);
}

}  // namespace tokenferry::internal
