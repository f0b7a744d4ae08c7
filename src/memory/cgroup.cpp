// Reads memory limits and usage from the cgroup file system.
#include "memory/cgroup.hpp"

#include <algorithm>
#include <format>

#include "base/posix.hpp"
#include "base/proc_files.hpp"

namespace tokenferry::internal {
namespace {

constexpr std::chrono::milliseconds kPollInterval{100};
// Reserved for page tables, and for the pages that the ranks touch between two measurements.
constexpr int64_t kMaxReserveBytes = int64_t{64} << 20;

}  // namespace

struct Cgroup::FileNames {
  std::string_view controller;
  const char *mount, *limit, *usage, *swap_limit, *swap_usage;
  bool swap_includes_memory;
  std::string_view active_cache, inactive_cache;  // shared memory is in neither
};

Cgroup::Cgroup(const std::string& root) : meminfo_(root + "/proc/meminfo") {
  static constexpr FileNames kVersions[] = {
      {",memory,", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes",
       "/memory.memsw.limit_in_bytes", "/memory.memsw.usage_in_bytes", true, "total_active_file",
       "total_inactive_file"},
      {",,", "/sys/fs/cgroup", "/memory.max", "/memory.current", "/memory.swap.max", "/memory.swap.current",
       false, "active_file", "inactive_file"}};
  const int64_t host_bytes = sum_integers(meminfo_, {"MemTotal:"}) << 10;

  std::ifstream lines(root + "/proc/self/cgroup");
  for (std::string id, controllers, path; directories_.empty() && std::getline(lines, id, ':') &&
                                          std::getline(lines, controllers, ':') &&
                                          std::getline(lines, path);) {
    files_ =
        std::ranges::find_if(kVersions, [listed = std::format(",{},", controllers)](const FileNames& files) {
          return listed.contains(files.controller);
        });
    if (files_ == std::end(kVersions)) continue;
    // In a container only a prefix of this path may exist, which is then the container's own cgroup.
    if (!path.ends_with('/')) path += '/';
    for (size_t end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
      std::string directory = root + files_->mount + path.substr(0, end);
      if (read_integer(directory + files_->limit).value_or(INT64_MAX) < host_bytes)
        directories_.push_back(std::move(directory));
    }
  }
}

MemoryLimit Cgroup::get_limit() const {
  MemoryLimit tightest;
  const int64_t free_swap = sum_integers(meminfo_, {"SwapFree:"}) << 10;
  for (const std::string& directory : directories_) {
    const auto read_bytes = [&](const char* file, int64_t fallback) {
      return std::min(read_integer(directory + file).value_or(fallback), INT64_MAX / 4);
    };
    const int64_t limit = read_bytes(files_->limit, INT64_MAX);
    const int64_t unused = limit - read_bytes(files_->usage, 0);
    const int64_t swap = read_bytes(files_->swap_limit, INT64_MAX) - read_bytes(files_->swap_usage, 0) -
                         (files_->swap_includes_memory ? unused : 0);
    const int64_t cache = sum_integers(directory + "/memory.stat",
                                       {files_->active_cache, files_->inactive_cache, "slab_reclaimable"});
    const int64_t available_bytes = std::max<int64_t>(
        unused + cache + std::clamp<int64_t>(swap, 0, free_swap) - std::min(limit / 32, kMaxReserveBytes), 0);
    if (available_bytes < tightest.free_bytes)
      tightest = {available_bytes, std::format("the cgroup's memory limit of {} leaves {} bytes: raise it",
                                               limit, available_bytes)};
  }
  return tightest;
}

std::shared_ptr<CgroupMonitor> CgroupMonitor::shared() {
  static std::weak_ptr<CgroupMonitor> instance;
  static ForkGuard fork_guard;
  const std::lock_guard lock(get_fork_mutex());
  if (auto monitor = instance.lock(); monitor && !fork_guard.is_forked_child()) return monitor;
  Cgroup cgroup;
  if (!cgroup.is_limited()) return nullptr;
  auto monitor = make_fork_safe<CgroupMonitor>(std::move(cgroup));
  instance = monitor;
  fork_guard = {};
  return monitor;
}

CgroupMonitor::CgroupMonitor(Cgroup cgroup) : cgroup_(std::move(cgroup)) {
  // If threads or memory are exhausted, only the calls that touch new pages measure. Not
  // start_periodic_thread, which allocates on the new thread, where std::bad_alloc would terminate the
  // process.
  try {
    thread_ = std::jthread([this](const std::stop_token& stop) {
      const auto is_stopped = [&] { return stop.stop_requested(); };
      std::unique_lock lock(mutex_);
      try {
        while (!stop_condition_.wait_for(lock, stop, kPollInterval, is_stopped)) measure();
      } catch (const std::bad_alloc&) {
        invalidate();
      }
    });
  } catch (const std::system_error&) {
    invalidate();
  }
}

MemoryLimit CgroupMonitor::measure() {
  MemoryLimit memory_limit = cgroup_.get_limit();
  free_bytes_ = memory_limit.free_bytes;
  return memory_limit;
}

int64_t CgroupMonitor::get_cached_free_bytes() {
  const int64_t available_bytes = free_bytes_;
  return available_bytes == kUnknown ? measure().free_bytes : available_bytes;
}

}  // namespace tokenferry::internal
