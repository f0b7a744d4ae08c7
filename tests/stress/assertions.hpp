// Assertions for the stress tests. They throw std::logic_error, which no handler of library errors catches.
#pragma once

#include <format>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "base/posix.hpp"

namespace tokenferry::stress {

template <class... Args>
void assert_true(bool condition, std::format_string<Args...> message, Args&&... args) {
  if (!condition) throw std::logic_error(std::format(message, std::forward<Args>(args)...));
}

inline void assert_no_mismatch(const std::string& mismatch) { assert_true(mismatch.empty(), "{}", mismatch); }

inline std::string format_list(const std::vector<int>& values) { return std::format("{:n}", values); }

inline double get_elapsed_seconds(int64_t start_ns) {
  return static_cast<double>(get_steady_ns() - start_ns) * 1e-9;
}

}  // namespace tokenferry::stress
