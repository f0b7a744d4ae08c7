// Reads the process's resource usage from /proc, and checks for leaks.
#include "resource_usage.hpp"

#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <vector>

#include "assertions.hpp"
#include "base/text.hpp"
#include "process_group.hpp"

namespace tokenferry::stress {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> find_new_resources(const ResourceUsage& before, const ResourceUsage& now) {
  std::vector<std::string> added;
  std::ranges::set_difference(now.descriptors, before.descriptors, std::back_inserter(added));
  std::ranges::set_difference(now.mappings, before.mappings, std::back_inserter(added));
  return added;
}

}  // namespace

ResourceUsage::ResourceUsage() {
  for (const fs::path& entry : fs::directory_iterator("/proc/self/fd")) {
    std::error_code error;
    const std::string target = fs::read_symlink(entry, error);
    if (error) continue;
    descriptors.insert(target);
    if (struct stat status{}; target.starts_with("/memfd:") && ::stat(entry.c_str(), &status) == 0)
      shared_bytes += status.st_blocks * 512;
  }

  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line[line.find(' ') + 4] == 's') mappings.insert(line.substr(line.find_first_of("/[")));
  }

  std::ifstream status("/proc/self/status");
  for (std::string field; status >> field;) {
    if (field == "Threads:") status >> thread_count;
    if (field == "RssAnon:") status >> private_bytes;
    if (field == "VmPTE:") status >> page_table_bytes;
  }
  private_bytes *= 1024;
  page_table_bytes *= 1024;
  assert_true(thread_count > 0 && private_bytes > 0, "cannot read /proc/self/status");
}

void assert_no_new_files(const ResourceUsage& before) {
  for (const std::string& target : find_new_resources(before, {}))
    assert_true(!fs::is_regular_file(target), "SIGKILL would leak the file {}", target);
}

void assert_no_leaks(const ResourceUsage& before) {
  // The kernel still counts a thread briefly after it has been joined.
  const int64_t start_ns = get_steady_ns();
  while (ResourceUsage().thread_count > before.thread_count && get_elapsed_seconds(start_ns) < 5)
    sleep_poll_interval();

  const ResourceUsage now;
  std::string leaks = now.thread_count > before.thread_count
                          ? std::format("{} threads", now.thread_count - before.thread_count)
                          : "";
  for (const std::string& target : find_new_resources(before, now)) add_clause(leaks, target);
  assert_true(leaks.empty(), "leaked: {}", leaks);
}

}  // namespace tokenferry::stress
