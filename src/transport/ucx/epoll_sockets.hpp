// Finds the sockets that a library has opened, through the epoll descriptor on which it waits for them.
#pragma once

#include <sys/stat.h>

#include <format>
#include <fstream>
#include <string>
#include <vector>

#include "base/proc_files.hpp"

namespace tokenferry::transport {

// Returns the sockets that `epoll_fd` watches, directly or through nested epoll descriptors.
inline std::vector<int> find_epoll_sockets(int epoll_fd) {
  constexpr std::string_view kWatchedKey = "tfd:";
  std::vector<int> sockets;
  for (std::vector<int> unvisited{epoll_fd}; !unvisited.empty();) {
    std::ifstream description(std::format("/proc/self/fdinfo/{}", unvisited.back()));
    unvisited.pop_back();
    for (std::string line; std::getline(description, line);) {
      if (!line.starts_with(kWatchedKey)) continue;
      const auto fd = static_cast<int>(parse_leading_integer(line.substr(kWatchedKey.size())).value_or(-1));
      if (struct stat status{}; ::fstat(fd, &status) == 0)
        (S_ISSOCK(status.st_mode) ? sockets : unvisited).push_back(fd);
    }
  }
  return sockets;
}

}  // namespace tokenferry::transport
